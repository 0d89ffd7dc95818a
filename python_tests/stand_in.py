"""A device that computes on the CPU, refuses what a GPU would, and counts its copies and waits.

It is a backend of torch's dispatcher, so its tensors are plain ones, and views, autograd and
`inference_mode` work on them as on a GPU's. Each kernel relabels its arguments as the CPU's, runs
the CPU's kernel, and relabels the results. dlmengine's own ops have no kernel on it.

Importing this makes it torch's accelerator for good, so it needs a process of its own.
"""

import ctypes
import re
import sys
from collections import Counter
from contextlib import contextmanager
from functools import cache, partial
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import backend_registration

import dlmengine
from dlmengine.layers import devices
from dlmengine.loading import device

NAME = "standin"
backend_registration.rename_privateuse1_backend(NAME)
DEVICE = torch.device(NAME, 0)
KINDS = "cuda", "mps"  # the second has no float64, and fewer kernels
CPU, aten = torch.device("cpu"), torch.ops.aten
PRODUCT, TESTS = str(Path(dlmengine.__file__).parent), str(Path(__file__).parent)
BUILDING_BLOCKS = "/layers/", "/backbones/", "/samplers/", "/learning/canvases"


state = SimpleNamespace(
    kind="cuda",
    counts=Counter(),  # of each op by its name, of "uploads", and of "reads", which are waits
    broken=None,  # the name of an op whose results are to be wrong
    excuses_tests=False,  # whether a test's own lines may mix devices. The product's never may.
)


@contextmanager
def acting_as(kind):
    before, state.kind = state.kind, kind
    devices.runs.cache_clear()
    try:
        yield DEVICE
    finally:
        state.kind = before
        devices.runs.cache_clear()


@contextmanager
def counting():
    """Yields a Counter, which is filled on leaving."""
    before, counts = state.counts.copy(), Counter()
    yield counts
    counts.update(state.counts - before)


def _is_excused():
    """Whether a test chose the devices: by its own line, or for a layer that it calls itself."""
    frame, entry = sys._getframe(), None
    while state.excuses_tests and frame is not None:
        if (name := frame.f_code.co_filename).startswith(PRODUCT):
            entry = name.removeprefix(PRODUCT)
        elif name.startswith(TESTS) and name != __file__:
            return entry is None or entry.startswith(BUILDING_BLOCKS)
        frame = frame.f_back
    return False


def _refuse(error):
    if not _is_excused():
        raise error


_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_DLPACK_CPU, _DLPACK_OTHER, _DLPACK_DEVICE_AT = 1, 12, 8


def _relabelled(tensor, code):
    """The same memory, as another device's."""
    capsule = torch._C._to_dlpack(tensor)
    ctypes.c_int32.from_address(_address(capsule, b"dltensor") + _DLPACK_DEVICE_AT).value = code
    return torch._C._from_dlpack(capsule)


def _on_device(value):
    if isinstance(value, list | tuple):
        return type(value)(map(_on_device, value))
    if not isinstance(value, Tensor):
        return value
    if state.kind == "mps" and value.dtype == torch.float64:
        _refuse(TypeError("Cannot convert a tensor to float64, as the device doesn't support it."))
    return _relabelled(value, _DLPACK_OTHER)


class _OwnGenerator(torch._C.Generator):
    device = DEVICE


class _AnyGenerator(type):
    def __instancecheck__(cls, value):
        return isinstance(value, torch._C.Generator)


class _Generator(metaclass=_AnyGenerator):
    """`torch.Generator`, for which a backend in Python has no hook. Ours are noted CPU ones."""

    def __new__(cls, device="cpu"):
        if torch.device(device).type != DEVICE.type:
            return torch._C.Generator(device)
        made = _OwnGenerator()
        return _generators.setdefault(made._cdata, made)


_generators = {}


def _on_host(name, value):
    if isinstance(value, Tensor):
        if not value.is_cpu:
            return _relabelled(value, _DLPACK_CPU)
        if value.dim():
            _refuse(RuntimeError(f"{name}: expected all tensors to be on the same device."))
    elif isinstance(value, list | tuple):
        return [_on_host(name, each) for each in value]
    elif isinstance(value, torch.device):
        return CPU
    elif isinstance(value, torch._C.Generator) and value._cdata not in _generators:
        _refuse(RuntimeError(f"{name}: expected the device's generator, but found the CPU's."))
    return value


def _kernel(op):
    name, tags, schema = op.overloadpacket.__name__, op.tags, op._schema
    written = [(i, a.name) for i, a in enumerate(schema.arguments) if a.is_write]
    returns_arguments = any(each.alias_info for each in schema.returns)
    is_indexing = name in ("index", "index_put", "index_put_", "_index_put_impl_")
    waits = torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags
    compute = _OWN_KERNELS.get(name, op)

    def kernel(*args, **kwargs):
        if not _has_kernel(state.kind, op):
            _refuse(NotImplementedError(f"torch has no {state.kind} kernel for {op}."))
        state.counts[name] += 1
        targets = [args[i] if i < len(args) else kwargs[key] for i, key in written]
        if any(isinstance(target, Tensor) and target.is_cpu for target in targets):
            _refuse(RuntimeError(f"{name}: expected all tensors to be on the same device."))
        if is_indexing and not args[0].is_cpu:
            args = args[0], _indices(args[1]), *args[2:]
        elif waits and "output_size" not in kwargs:
            state.counts["reads"] += 1
        host = [_on_host(name, each) for each in args]
        named = {key: _on_host(name, each) for key, each in kwargs.items()}
        outputs = [key for _, key in written if key in named and not named[key].numel()]
        named |= {key: named[key].clone() for key in outputs}  # so that they can be resized
        result = compute(*host, **named)
        if name == state.broken:
            (result if isinstance(result, Tensor) else result[0]).neg_()
        for key in outputs:
            _become(kwargs[key], named[key])
        if returns_arguments:
            return targets[0] if len(schema.returns) == 1 else tuple(targets)
        return _on_device(result)

    return kernel


def _indices(indices):
    """As on a GPU, they may be the host's, and a mask's count is waited for."""
    state.counts["uploads"] += sum(i is not None and i.is_cpu for i in indices)
    state.counts["reads"] += sum(
        i is not None and not i.is_cpu and i.dtype == torch.bool for i in indices
    )
    return [_on_device(i) if i is not None and i.is_cpu else i for i in indices]


def _copy(source, target, non_blocking=False):
    if source.is_cpu != target.is_cpu:
        state.counts["uploads" if source.is_cpu else "reads"] += 1
    into, out_of = (t if t.is_cpu else _relabelled(t, _DLPACK_CPU) for t in (target, source))
    into.copy_(out_of)
    return target


_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def _become(tensor, host):
    storage = _on_device(host).untyped_storage()
    aten.set_.source_Storage_storage_offset.redispatch(
        _CPU_KEY, tensor, storage, 0, host.shape, host.stride()
    )
    return tensor


def _resize(tensor, size, memory_format=None):
    if list(tensor.shape) == size:
        return tensor
    return _become(tensor, _relabelled(tensor, _DLPACK_CPU).clone().resize_(size))


def _int_mm(a, b):
    """With cuBLAS's limits."""
    (m, k), n = a.shape, b.shape[1]
    if m <= 16 or k % 8 or n % 8:
        raise RuntimeError(f"_int_mm needs over 16 rows, and multiples of 8, not {m, k, n}.")
    if a.stride(1) != 1 or b.stride(0) != 1:
        raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED: _int_mm needs rows times columns.")
    return (a.double() @ b.double()).int()


def _flash_attention(q, k, v, q_starts, k_starts, most_q, most_k, dropout, causal, debug, **more):
    """Flash attention's contract for lanes that lie end to end, except that it takes float32."""
    if q.shape[2] % 8 or q.shape[2] > 256 or any(t.stride(2) != 1 for t in (q, k, v)):
        raise RuntimeError("FlashAttention takes contiguous heads of 8, 16 and so on to 256.")
    assert q_starts.dtype == k_starts.dtype == torch.int32 and q.dtype == k.dtype == v.dtype
    queries, keys = q_starts.diff().tolist(), k_starts.diff().tolist()
    assert max(queries) <= most_q and max(keys) <= most_k and q_starts[0] == k_starts[0] == 0
    assert not (dropout or causal or debug or more.keys() - {"scale"})
    lanes = zip(q.split(queries), k.split(keys), v.split(keys), strict=True)
    attend = partial(F.scaled_dot_product_attention, enable_gqa=True, **more)
    mixed = [attend(*(t.transpose(0, 1) for t in lane)).transpose(0, 1) for lane in lanes]
    return torch.cat(mixed), *torch.empty(4, 0)


def _grouped_mm(a, b, offs):
    """As on an H100. Everywhere else, torch reads the offsets and loops."""
    state.counts["reads"] += state.kind != "cuda" or a.dtype != torch.bfloat16
    return aten._grouped_mm(a, b, offs)


_OWN_KERNELS = {
    "_int_mm": _int_mm,
    "_grouped_mm": _grouped_mm,
    "_flash_attention_forward": _flash_attention,
}


@cache
def _declarations():
    """Each op's entry in torch's own table, which says what devices have a kernel for it."""
    text = (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text()
    entries = re.sub(r"#.*", "", text).split("\n- func: ")
    return {entry.partition("(")[0]: entry for entry in entries}


@cache
def _has_kernel(kind, op):
    entry = _declarations().get(op.name().removeprefix("aten::"), "")
    entries = [entry, *map(_declarations().get, re.findall(r"structured_delegate: (\S+)", entry))]
    serving = rf"\b{kind.upper()}\b[\w, ]*:|Composite|ufunc_inner_loop"
    return not entry or any(re.search(serving, each) for each in entries)


# Files and tests that the whole suite leaves out on the stand-in, as they are about the CPU itself.
OF_THE_CPU = (
    "test_product.py::test_doctor_checks_every_path",
    "test_build.py",  # it tests the choice of a device, which the stand-in overrides
    "test_same_bits.py",
    "test_cores.py",
    "test_weights_cache.py",
    "test_every_matrix_is_rounded_and_counted",
    # These expect the device's name, or the host's memory.
    "test_loading_is_logged",
    "test_info_needs_no_weights",
    "test_a_model_too_large",
    "test_too_little_memory_is_refused",
    # It needs the same bits: fed back for 20 passes, random weights amplify any rounding.
    "traces_and_is_stored_whole[diffusiongemma]",
)


def take_the_cpus_place(patch):
    """Whatever the tests load on the CPU is loaded on the stand-in, and still in float32."""
    state.excuses_tests = True
    choose_device, choose_dtype = device.choose_device, device.choose_dtype
    changed = {
        "choose_device": lambda asked: DEVICE if (own := choose_device(asked)) == CPU else own,
        "choose_dtype": lambda dtype, on: choose_dtype(dtype or "float32", on),
        "say_if_folded": lambda _: None,
    }
    modules = [module for name, module in sys.modules.items() if name.startswith("dlmengine.")]
    for module in modules:
        for name in changed.keys() & vars(module).keys():
            patch.setattr(module, name, changed[name])
    close = partial(torch.testing.assert_close, check_device=False)
    patch.setattr(torch.testing, "assert_close", close)


def _numpy(tensor, *, force=False):
    if not tensor.is_cpu and _is_excused():
        tensor = tensor.cpu()
    return torch._C.TensorBase.numpy(tensor, force=force)


class _Module(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def synchronize(self, device=None):
        state.counts["reads"] += 1

    def mem_get_info(self, device=None):
        return (psutil.virtual_memory().available,) * 2

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, own, device=None):
        torch.set_rng_state(own)

    def memory_reserved(self, device=None):
        return 0

    memory_allocated = memory_reserved


def _install():
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
    torch.Generator, Tensor.numpy = _Generator, _numpy
    library = torch.library.Library("aten", "IMPL", "PrivateUse1")
    autocast = torch.library.Library("_", "IMPL", "AutocastPrivateUse1")
    special = {"_copy_from": _copy, "resize_": _resize}
    for name, kernel in special.items():
        library.impl(name, kernel)
    autocast.fallback(torch.library.fallthrough_kernel)
    for full in torch._C._dispatch_get_all_op_names():
        space, _, name = full.partition("::")
        has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, full)
        packet, _, overload = name.partition(".")
        if space != "aten" or packet in (*special, "copy_", "_to_copy"):
            continue
        keys = "CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
        if not any(map(has, keys)) and packet not in _OWN_KERNELS:
            continue
        op = getattr(getattr(aten, packet), overload or "default")
        if op.is_view or torch.Tag.inplace_view in op.tags or packet == "is_set_to":
            if has("CPU"):  # which touches no memory
                library.impl(name, partial(op.redispatch, _CPU_KEY))
        elif has("CPU") or not re.search(r"^new_|_like$|_view$", packet):  # those need no kernel
            library.impl(name, _kernel(op))
    return library, autocast


_LIBRARIES = _install()  # whose kernels last as long as they do
