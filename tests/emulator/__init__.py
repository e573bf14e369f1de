"""Builds the shipped .cu files as C++, so that their kernels and launchers run on the CPU."""

import functools
from dataclasses import replace
from pathlib import Path

from dyrelu_cuda import loader
from dyrelu_cuda._build.recipe import CSRC
from dyrelu_cuda._build.toolkit import find_toolkit

HERE = Path(__file__).parent
H100_MULTIPROCESSORS = 132


class Emulator:
    """The CUDA back end for CPU tensors. Like the real one, it builds each library on demand."""

    def __init__(self, csrc=CSRC, flags=("-O1",), link_flags=()):
        self.include_dirs = (csrc, HERE)
        self.flags = (*flags, "-fno-strict-aliasing", f"-isystem{find_toolkit() / 'include'}")
        self.link_flags = link_flags
        recipe = loader.Recipe(
            name="dyrelu_emulator",
            sources=(HERE / "backend.cpp", HERE / "module.cpp", HERE / "scheduler.cpp"),
            include_dirs=self.include_dirs,
            flags=(*loader.core_recipe().flags, *self.flags),
            link_flags=link_flags,
        )
        self.path, module = loader.build(recipe), loader.load(recipe)
        self.backend, self.configure, self.launches = (
            module.backend,
            module.configure,
            module.launches,
        )
        self.kernels_for = functools.cache(self._kernels_for)

    def _kernels_for(self, _device_type, dtype, functor):
        native = loader.library_recipe("cpu", dtype, functor)
        recipe = replace(
            native,
            name=native.name.replace("cpu", "emulated"),
            sources=(HERE / "library.cpp",),
            include_dirs=self.include_dirs,
            flags=(*native.flags, *self.flags),
            link_flags=(*self.link_flags, str(self.path)),
        )
        return loader.load_core().Kernels(self.backend, str(loader.build(recipe)))
