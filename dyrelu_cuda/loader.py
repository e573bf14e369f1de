"""Builds and loads each set of kernels on first use, and says once why when it cannot.

A call needs the core module, on CUDA the GPU module too, and the library for its device type,
dtype and activation. A failure to build one of them leaves all that does not need it.
"""

import functools
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ._build import architectures, builder, cache
from ._build.architectures import gpu_architectures
from ._build.cache import cache_folder
from ._build.errors import KernelsUnavailableError, kernels_are_required
from ._build.key import input_digests
from ._build.recipe import Recipe, core_recipe, every_library_recipe, gpu_recipe, library_recipe

__all__ = [
    "KernelsUnavailableError",
    "Recipe",
    "build",
    "cache_folder",
    "core_recipe",
    "gpu_architectures",
    "gpu_recipe",
    "kernels_for",
    "library_recipe",
    "load",
    "load_core",
    "load_extension",
]

_lock = threading.RLock()
_modules: dict[str, ModuleType] = {}  # By device type: the core, and the GPU module.
_module_inputs: dict[Path, str] = {}  # The digest of each file that those were compiled from.
_kernels: dict[tuple[str, torch.dtype, str], Any] = {}  # None where the reference runs.
_failures: dict[Recipe, KernelsUnavailableError] = {}
_reported_causes: set[str] = set()


def load_extension() -> ModuleType:
    """Builds all the kernels that are not in the cache, and returns the extension module.

    CUDA kernels are included if torch has CUDA, and a GPU is visible or TORCH_CUDA_ARCH_LIST is
    set. Failing to build those is a warning, unless DYRELU_REQUIRE_KERNELS=1.

    Raises:
        KernelsUnavailableError: a `RuntimeError` with the cause and the cure.
    """
    _prepare_everything("cpu")
    if architectures.cuda_is_wanted():
        try:
            _prepare_everything("cuda")
        except KernelsUnavailableError as error:
            _report("cuda", error)
    return _modules["cpu"]


def load_core() -> ModuleType:
    """The extension module, without building any activation's kernels."""
    _prepare("cpu", [])
    return _modules["cpu"]


def kernels_for(device_type: str, dtype: torch.dtype, functor: str) -> Any:
    """The core's `Kernels` for this activation functor, or None after one warning.

    With DYRELU_REQUIRE_KERNELS=1, raises `KernelsUnavailableError` in place of returning None.
    """
    key = (device_type, dtype, functor)
    try:
        return _kernels[key]
    except KeyError:
        pass
    try:
        kernels = _load_kernels(*key)
    except KernelsUnavailableError as error:
        _report(device_type, error)
        kernels = None
    return _kernels.setdefault(key, kernels)  # Threads that race here all get the first one.


def build(recipe: Recipe) -> Path:
    """The recipe's binary: as setup.py built it, else from the cache, compiled if need be."""
    return _build_all([recipe])[0]


def load(recipe: Recipe) -> ModuleType:
    """Builds an extension module's recipe, and imports the module."""
    return cache.import_module(build(recipe))


def _load_kernels(device_type: str, dtype: torch.dtype, functor: str) -> Any:
    # ROCm's devices are "cuda" too.
    if device_type != "cpu" and (device_type != "cuda" or torch.version.cuda is None):
        raise KernelsUnavailableError(
            f"There are no kernels for this {device_type!r} device. "
            "Use the CPU, or an NVIDIA GPU with a CUDA build of torch."
        )
    recipe = library_recipe(device_type, dtype, functor)
    _check_shared_headers(recipe)
    (library,) = _prepare(device_type, [recipe])
    try:
        return _modules["cpu"].Kernels(_modules[device_type].backend, str(library))
    except RuntimeError as error:
        raise cache.does_not_load(library, error) from error


def _check_shared_headers(library: Recipe) -> None:
    """After an upgrade under a running program, a library and a module may disagree on layouts."""
    for path, digest in input_digests(library).items():
        if _module_inputs.get(path, digest) != digest:
            raise KernelsUnavailableError(
                "The kernels' sources changed since this program loaded them. Run it again."
            )


@functools.cache
def _prepare_everything(device_type: str) -> None:
    _prepare(device_type, every_library_recipe(device_type))


def _prepare(device_type: str, libraries: Sequence[Recipe]) -> list[Path]:
    """Builds these libraries along with the modules that they need, and imports the modules."""
    with _lock:
        modules = {}
        if "cpu" not in _modules:
            modules["cpu"] = core_recipe()
        if device_type == "cuda" and "cuda" not in _modules:
            architectures.check_request_covers_a_gpu()
            modules["cuda"] = gpu_recipe()
        paths = _build_all([*modules.values(), *libraries])
        for (name, recipe), path in zip(modules.items(), paths, strict=False):
            _modules[name] = cache.import_module(path)
            _module_inputs.update(input_digests(recipe))
        return paths[len(modules) :]


def _build_all(recipes: Sequence[Recipe]) -> list[Path]:
    """Their binaries, or raises the first failure. A process tries no failed build again."""
    _raise_known_failure(recipes)
    found = {recipe: path for recipe in recipes if (path := cache.find(recipe))}
    missing = [recipe for recipe in recipes if recipe not in found]
    for recipe, outcome in builder.build_into(cache_folder(), missing).items():
        if isinstance(outcome, Path):
            found[recipe] = outcome
        else:
            _failures[recipe] = outcome
    _raise_known_failure(recipes)
    return [found[recipe] for recipe in recipes]


def _raise_known_failure(recipes: Sequence[Recipe]) -> None:
    for recipe in recipes:
        if recipe in _failures:
            raise _failures[recipe].with_traceback(None)


def _report(device_type: str, error: KernelsUnavailableError) -> None:
    """Raises the error if kernels are required, and otherwise warns once for each cause."""
    if kernels_are_required():
        raise error
    with _lock:
        if error.cause in _reported_causes:
            return
        _reported_causes.add(error.cause)
    warnings.warn(
        f"dyrelu_cuda runs its slower PyTorch reference on {device_type}. {error}",
        RuntimeWarning,
        stacklevel=3,
    )
