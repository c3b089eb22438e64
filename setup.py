"""Builds the C extensions. Everything else about the package is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

KERNELS = ("audio", "code", "formats", "image", "storage", "video")


def kernel(package: str) -> Extension:
    folder = f"src/feedline/{package}/kernel"
    return Extension(
        f"feedline.{package}._kernel",
        sources=sorted(glob(f"{folder}/*.c")),
        depends=sorted(glob(f"{folder}/*.h")),
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        extra_compile_args=["-std=c11", "-O3", "-Wall", "-Wextra", "-fvisibility=hidden"],
        py_limited_api=True,
    )


setup(
    ext_modules=[kernel(name) for name in KERNELS],
    exclude_package_data={"": ["*.c", "*.h"]},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
