"""`dlmengine doctor`."""

import platform
from collections.abc import Callable, Iterable
from importlib.metadata import version
from typing import Any

from dlmengine import __version__
from dlmengine.cli.options import with_loading_flags
from dlmengine.cli.output import say
from dlmengine.errors import BuildError, Error

LIBRARIES = ("torch", "numpy", "safetensors", "huggingface-hub", "transformers")


@with_loading_flags
def doctor(loading: dict[str, Any]) -> None:
    """Check the compiled kernels against plain torch, on every device.

    With --model, also check that model's weights, special tokens and cache.
    """
    # Said before the extension is loaded, as that may be what fails.
    say(f"dlmengine {__version__}, Python {platform.python_version()}, {platform.platform()}")
    say(", ".join(f"{name} {version(name)}" for name in LIBRARIES))

    import torch

    from dlmengine import doctor as health
    from dlmengine.loading.cache import SUFFIX, cache_folder
    from dlmengine.loading.device import gpus
    from dlmengine.steering.op import extension, why_folded

    cuda = f"CUDA for {extension.cuda_archs}" if extension.cuda_archs else "no CUDA"
    say(f"Build: compiler {extension.compiler}; {cuda}")
    say(
        f"cpu: {torch.get_num_threads()} threads, using the {extension.cpu_kernel()} kernel for "
        f"the op and {extension.product_kernels()[0]} for products"
    )
    if (folder := cache_folder()) is not None:
        size = sum(path.stat().st_size for path in folder.glob(f"*{SUFFIX}"))
        say(f"Packed weights: {size / 1e9:.1f} GB in {folder}, which you may delete")
    for device in gpus():
        if device.type == "cuda":
            gpu = torch.cuda.get_device_properties(device)
            memory = f"{gpu.total_memory / 2**30:.0f} GiB"
            say(f"{device}: {gpu.name}, sm_{gpu.major}{gpu.minor}, {memory}")
        how = f"runs in plain torch. {why}" if (why := why_folded(device)) else "is fused."
        say(f"{device}: the steering op {how}")
    if not gpus():
        say("GPU: none found" if torch.version.cuda else "GPU: none, as this torch has no CUDA")

    say()
    passed = _run(health.checks())
    if loading:
        passed += _check_model(loading)
    if not all(passed):
        raise BuildError(f"{passed.count(False)} of {len(passed)} checks failed.")
    say(f"\nAll {len(passed)} checks passed.")


def _check_model(loading: dict[str, Any]) -> list[bool]:
    from dlmengine.checkup import Checkup
    from dlmengine.engine import Engine

    say()
    engine = Engine.load(**loading)
    revision = f" at {engine.identity.revision[:7]}" if engine.identity.revision else ""
    weights = f", {loading['weights']} weights" if "weights" in loading else ""
    say(
        f"Model: {engine.identity.id}{revision} ({engine.recipe.name}), on {engine.device} in "
        f"{str(engine.dtype).removeprefix('torch.')}{weights}"
    )
    return _run(Checkup(engine).checks())


def _run(checks: Iterable[tuple[str, Callable[[], str | None]]]) -> list[bool]:
    """Whether each passed."""
    passed = []
    for name, check in checks:
        try:
            found = check()
        except (Error, RuntimeError) as failure:  # torch reports a failed launch as the latter
            passed.append(False)
            say(f"FAILED  {name}: {failure}")
        else:
            passed.append(True)
            say(f"ok      {name}: {found}" if found else f"ok      {name}")
    return passed
