"""The back ends on which the op suite runs, and a record of which path each call took."""

import functools
import os
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import mock

import pytest
from emulator import H100_MULTIPROCESSORS, Emulator

from dyrelu_cuda import loader
from dyrelu_cuda._build import builder
from dyrelu_cuda._build.commands import compile_command
from dyrelu_cuda._build.recipe import CSRC
from dyrelu_cuda._build.toolkit import find_toolkit
from dyrelu_cuda._runtime import router

SANITIZE = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")
SANITIZED = os.environ.get("DYRELU_TEST_SANITIZED") == "1"


@dataclass
class Backend:
    name: str
    calls: Counter = field(default_factory=Counter)  # of "forward", "replay" and "backward"

    @property
    def device(self):
        return "cuda" if self.name == "cuda" else "cpu"

    @property
    def emulated(self):
        return self.name.startswith("emulated")


def skip_without_toolkit():
    try:
        find_toolkit()
    except loader.KernelsUnavailableError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"needs a CUDA toolkit: {error}")


@functools.cache
def load_emulator():
    skip_without_toolkit()
    csrc = Path(os.environ.get("DYRELU_TEST_CSRC", CSRC))  # a copy with a planted defect
    if SANITIZED:
        return Emulator(csrc, flags=("-O0", *SANITIZE), link_flags=SANITIZE)
    return Emulator(csrc)


def sanitize_every_build():
    """Makes the whole process use ops and CPU kernels that were built with ASan and UBSan."""
    preload = {"LD_PRELOAD": os.environ.pop("LD_PRELOAD")}  # ASan slows g++, and crashes nvcc

    def command_for(recipe, folder):
        # An extension's build ends by loading its result, which aborts without ASan's allocator.
        command = compile_command(recipe, folder)
        return (
            replace(command, variables=command.variables | preload)
            if recipe.is_extension
            else command
        )

    def sanitized(make_recipe, optimisation):
        def make(*arguments):
            recipe = make_recipe(*arguments)
            flags = (*recipe.flags, optimisation, *SANITIZE)
            return replace(recipe, flags=flags, link_flags=recipe.link_flags + SANITIZE)

        return make

    builder.compile_command = command_for
    loader.core_recipe = sanitized(loader.core_recipe, "-O1")
    loader.library_recipe = sanitized(loader.library_recipe, "-O0")  # -O1 doubles the build


class Intercepted:
    """Kernels whose entries go through intercept("forward" or the like, entry, arguments)."""

    def __init__(self, kernels, intercept):
        self.kernels, self.intercept = kernels, intercept

    def __getattr__(self, name):
        found = getattr(self.kernels, name)
        if not callable(found):
            return found
        return lambda *arguments: self.intercept(name.rpartition("_")[2], found, arguments)


def intercepting(intercept, kernels_for=loader.kernels_for):
    return mock.patch.object(
        router, "kernels_for", new=lambda *key: Intercepted(kernels_for(*key), intercept)
    )


@contextmanager
def using(name, multiprocessors=H100_MULTIPROCESSORS):
    """Runs ops on the named back end, and counts the native calls."""
    backend, kernels_for = Backend(name), loader.kernels_for
    if backend.emulated:
        load_emulator().configure(name.endswith("reversed"), multiprocessors)
        kernels_for = load_emulator().kernels_for

    def count(direction, entry, arguments):
        backend.calls[direction] += 1
        return entry(*arguments)

    with intercepting(count, kernels_for):
        yield backend


def reference_only():
    """Makes every module run in plain PyTorch."""
    return mock.patch.object(router, "kernels_for", return_value=None)
