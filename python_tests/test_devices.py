"""What stands in for our kernels and for float64 on a GPU, and the copies to and from one."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import OpCase

from dlmengine.layers.devices import ALIGNMENT, CPU, Upload, runs, send
from dlmengine.steering import op
from dlmengine.steering.folded import steer_folded_


@pytest.mark.parametrize("dtype", op.DTYPES.values(), ids=op.DTYPES)
@pytest.mark.parametrize("gate", ["relu", "linear", "native"])
@pytest.mark.parametrize("has_options", [False, True])
def test_the_folded_op_equals_the_whole_dictionary_edit(dtype, gate, has_options):
    case = OpCase((3, 9, 70), dtype, gate=gate, masked=has_options, scaled=has_options)
    x = case.x.clone()
    with torch.autocast("cpu"):  # a host program's, which must not round its products
        steer_folded_(x, *case.arguments)
    case.check(x)


def test_the_folded_op_leaves_alone_the_rows_that_the_kernel_does():
    case = OpCase((5, 4, 32))
    case.row[:], case.step[:] = torch.tensor([[-1, 3, 1, 2, 0], [0, 0, 4, 0, 0]])
    case.alpha[2], case.x[:4, 0, 0] = 0, torch.inf
    x = case.x.clone()
    steer_folded_(x, *case.arguments)
    assert x[:4].equal(case.x[:4]) and not x[4].equal(case.x[4])


def test_arrays_of_any_type_and_layout_share_one_aligned_buffer():
    grid = np.arange(15).reshape(3, 5)
    first = Upload({"odd": grid[0] > 1, "turned": grid.T, "none": grid[0, :0]})
    second = Upload({"odd": grid.astype(np.float32)[:, 1], "short": grid.astype(np.int32)})
    buffer = send([first, second], CPU)
    for upload in (first, second):
        for name, array in upload.arrays.items():
            sent = upload.sent[name]
            assert np.array_equal(sent.numpy(), array) and sent.numpy().dtype == array.dtype
            assert sent.untyped_storage().data_ptr() == buffer.data_ptr()
            assert sent.storage_offset() * sent.itemsize % ALIGNMENT == 0


def test_a_shortage_of_memory_is_not_taken_for_a_missing_kernel():
    failures = [NotImplementedError(), torch.OutOfMemoryError()]

    def trial():
        raise failures.pop()

    with pytest.raises(torch.OutOfMemoryError):
        runs(trial)
    assert not runs(trial) and not runs(trial)


@pytest.mark.slow
def test_every_family_sampler_and_command_runs_on_the_stand_in():
    """In a process of its own, since torch takes one accelerator for good."""
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("check_stand_in.py")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
