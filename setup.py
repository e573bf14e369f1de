"""Ships csrc/ inside the package, and compiles it ahead of time if torch can be imported.

pip's default, isolated build has no torch, and so leaves compiling to the first call.
"""

import importlib.util
import shutil
import sys
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent


class CopySources(build_py):
    def run(self) -> None:
        # setuptools keeps what an earlier build copied, and the loader compiles all that it finds.
        shutil.rmtree(Path(self.build_lib, "dyrelu_cuda"), ignore_errors=True)
        super().run()


class BuildKernels(build_ext):
    def run(self) -> None:
        sys.path.insert(0, str(ROOT))
        from dyrelu_cuda._build import architectures, builder, cache, errors
        from dyrelu_cuda._build.recipe import core_recipe, every_library_recipe, gpu_recipe

        recipes = [core_recipe(), *every_library_recipe("cpu")]
        if architectures.cuda_is_wanted():
            recipes += [gpu_recipe(), *every_library_recipe("cuda")]
        root = ROOT if self.inplace else Path(self.build_lib).resolve()
        folder = root / cache.PREBUILT_FOLDER.relative_to(ROOT)
        shutil.rmtree(folder, ignore_errors=True)
        outcomes = builder.build_into(folder, recipes).values()
        for lock in folder.glob("*.lock"):
            lock.unlink()
        failures = {o.cause: o for o in outcomes if isinstance(o, errors.KernelsUnavailableError)}
        for error in failures.values():
            if errors.kernels_are_required():
                raise error
            self.warn(f"Some kernels are left to be compiled on first use. {error}")


class KernelDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        """Whether to run `build_ext` and tag the wheel with this platform."""
        return importlib.util.find_spec("torch") is not None


source_packages = [
    ".".join(("dyrelu_cuda", *folder.relative_to(ROOT).parts))
    for folder in sorted({ROOT / "csrc", *(path.parent for path in ROOT.glob("csrc/**/*.*"))})
]

setup(
    packages=find_packages(include=["dyrelu_cuda*"]) + source_packages,
    package_dir={"dyrelu_cuda": "dyrelu_cuda", "dyrelu_cuda.csrc": "csrc"},
    package_data={"": ["py.typed", "*.h", "*.cuh", "*.cpp", "*.cu", "glibc/bits/*.h"]},
    distclass=KernelDistribution,
    cmdclass={"build_py": CopySources, "build_ext": BuildKernels},
)
