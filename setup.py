"""Builds the extension. Everything else about the package is in pyproject.toml."""

import pybind11
from setuptools import find_packages, setup
from torch.utils import cpp_extension

COMMON_FLAGS = ["-O3", "-std=c++17", "-DTORCH_TARGET_VERSION=0x020a000000000000"]

extension = cpp_extension.CppExtension(
    "dlmengine._C",
    sources=["csrc/op.cpp", "csrc/module.cpp", "csrc/cpu/dispatch.cpp"],
    depends=["csrc/edit.h", "csrc/cpu/kernel.h", "csrc/cpu/dispatch.h"],
    include_dirs=[pybind11.get_include()],
    extra_compile_args={
        "cxx": [*COMMON_FLAGS, "-g0", "-fvisibility=hidden", "-ffp-contract=fast"],
    },
)
# The default also links c10 and torch_python, which would tie the binary to one torch release.
extension.libraries = ["torch_cpu"]

setup(
    packages=[*find_packages(include=["dlmengine*"]), "dlmengine.models"],
    package_dir={"dlmengine.models": "models"},
    package_data={"dlmengine": ["py.typed", "*.pyi"], "dlmengine.models": ["*/*"]},
    include_package_data=False,
    ext_modules=[extension],
    cmdclass={"build_ext": cpp_extension.BuildExtension},
)
