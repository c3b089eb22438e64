"""Builds the image kernel. Everything else about the package is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

KERNEL = "src/feedline/image/kernel"

setup(
    ext_modules=[
        Extension(
            "feedline.image._kernel",
            sources=sorted(glob(f"{KERNEL}/*.c")),
            depends=sorted(glob(f"{KERNEL}/*.h")),
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            extra_compile_args=["-std=c11", "-O3", "-Wall", "-Wextra", "-fvisibility=hidden"],
            py_limited_api=True,
        )
    ],
    exclude_package_data={"": ["*.c", "*.h"]},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
