"""Builds the native kernels, and installs `cli/` as `lmkit_cli`. The rest is in pyproject.toml."""

import platform
import sys
from copy import copy
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

NATIVE = Path("lmkit/kernels/cpu/csrc")
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
VNNI = [*AVX512, "-mavx512vnni"]
BUILDS = {"portable": []}
if platform.machine() == "x86_64":
    BUILDS |= {"avx2": AVX2, "avx512": AVX512, "vnni": VNNI, "bf16": [*VNNI, "-mavx512bf16"]}
# The threads are torch's own: its OpenMP library is loaded first, and so answers for both.
IS_MAC = sys.platform == "darwin"
FLAGS = ["-std=c++17", "-O2", "-g0", "-ffp-contract=off", "-fno-strict-aliasing"]
FLAGS += ["-ftree-vectorize", "-fvisibility=hidden", *["-Xpreprocessor"] * IS_MAC, "-fopenmp"]


class BuildSideBySide(build_ext):
    """The builds share their sources, so each needs its own folder for what it compiles."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or True

    def build_extension(self, extension: Extension) -> None:
        own = copy(self)
        own.build_temp = str(Path(self.build_temp, extension.name))
        build_ext.build_extension(own, extension)


setup(
    packages=[*find_packages(include=["lmkit", "lmkit.*"]), "lmkit_cli"],
    package_dir={"lmkit": "lmkit", "lmkit_cli": "cli"},
    package_data={"lmkit": ["py.typed"], "lmkit_cli": ["flags.json"]},
    cmdclass={"build_ext": BuildSideBySide},
    ext_modules=[
        Extension(
            f"lmkit.kernels.cpu._{name}",
            sorted(map(str, NATIVE.glob("*.cpp"))),
            depends=sorted(map(str, NATIVE.glob("*.h"))),
            extra_compile_args=FLAGS + flags,
            extra_link_args=[] if IS_MAC else ["-fopenmp"],
            optional=True,  # With no compiler, lmkit uses torch's kernels.
        )
        for name, flags in BUILDS.items()
    ],
)
