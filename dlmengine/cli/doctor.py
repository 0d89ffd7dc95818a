"""`dlmengine doctor`."""

import platform
from importlib.metadata import version

from dlmengine import __version__
from dlmengine.cli.output import say
from dlmengine.errors import BuildError, Error

LIBRARIES = ("torch", "numpy", "safetensors", "huggingface-hub", "transformers")


def doctor() -> None:
    """Check the compiled kernels against plain torch, on every device."""
    # Said before the extension is loaded, as that may be what fails.
    say(f"dlmengine {__version__}, Python {platform.python_version()}, {platform.platform()}")
    say(", ".join(f"{name} {version(name)}" for name in LIBRARIES))

    import torch

    from dlmengine import doctor as health
    from dlmengine.steering.op import extension

    cuda = f"CUDA for {extension.cuda_archs}" if extension.cuda_archs else "no CUDA"
    say(f"Build: compiler {extension.compiler}; {cuda}")
    say(
        f"cpu: {torch.get_num_threads()} threads, using the {extension.cpu_kernel()} kernel for "
        f"the op and {extension.product_kernels()[0]} for products"
    )
    for device in health.gpus():
        gpu = torch.cuda.get_device_properties(device)
        unused = "" if extension.cuda_archs else ". Unused: put nvcc on PATH and install again."
        size = f"{gpu.total_memory / 2**30:.0f} GiB"
        say(f"{device}: {gpu.name}, sm_{gpu.major}{gpu.minor}, {size}{unused}")
    if not health.gpus():
        say("GPU: none found" if torch.version.cuda else "GPU: none, as this torch has no CUDA")

    say()
    checks, failed = list(health.checks()), 0
    for name, check in checks:
        try:
            check()
        except (Error, RuntimeError) as failure:  # torch reports a failed launch as the latter
            failed += 1
            say(f"FAILED  {name}: {failure}")
        else:
            say(f"ok      {name}")
    if failed:
        raise BuildError(f"{failed} of {len(checks)} checks failed.")
    say(f"\nAll {len(checks)} checks passed.")
