"""Loads the kernels on first use, and says once why when it cannot.

There are two extension modules, so that a failed CUDA build leaves the CPU kernels: the core
(bindings and CPU kernels), and the CUDA kernels, which the core is given as a back end.
"""

import threading
import warnings
from dataclasses import replace
from types import ModuleType

import torch

from ._build import architectures, cache
from ._build.architectures import gpu_architectures
from ._build.cache import cache_folder, load
from ._build.errors import KernelsUnavailableError, kernels_are_required
from ._build.integrity import is_intact
from ._build.recipe import Recipe, core_recipe, gpu_recipe

__all__ = [
    "KernelsUnavailableError",
    "Recipe",
    "cache_folder",
    "core_recipe",
    "gpu_architectures",
    "gpu_recipe",
    "kernels_for",
    "load",
    "load_extension",
]

_lock = threading.RLock()
_kernels: dict[str, ModuleType] = {}  # The core, under each device type that it is ready for.
_failures: dict[str, KernelsUnavailableError] = {}  # The first error of each other device type.
_reported: set[KernelsUnavailableError] = set()


def load_extension() -> ModuleType:
    """Builds the kernels, or loads them from the cache, and returns the extension module.

    CUDA kernels are included if torch has CUDA, and a GPU is visible or TORCH_CUDA_ARCH_LIST is
    set. Failing to build those is a warning, unless DYRELU_REQUIRE_KERNELS=1.

    Raises:
        KernelsUnavailableError: a `RuntimeError` with the cause and the cure.
    """
    core = _load_once("cpu")
    if architectures.cuda_is_wanted():
        kernels_for("cuda")
    return core


def kernels_for(device_type: str) -> ModuleType | None:
    """The extension module if it has kernels for this device type, else None after one warning.

    With DYRELU_REQUIRE_KERNELS=1, raises `KernelsUnavailableError` in place of returning None.
    """
    if core := _kernels.get(device_type):
        return core
    try:
        return _load_once(device_type)
    except KernelsUnavailableError as error:
        if kernels_are_required():
            raise
        _warn_once(device_type, error)
        return None


def _load_once(device_type: str) -> ModuleType:
    with _lock:
        if device_type in _failures:
            raise _failures[device_type].with_traceback(None)
        if device_type not in _kernels:
            try:
                _kernels[device_type] = _load_kernels(device_type)
            except KernelsUnavailableError as error:
                _failures[device_type] = error
                raise
        return _kernels[device_type]


def _load_kernels(device_type: str) -> ModuleType:
    if device_type == "cpu":
        return load(core_recipe())
    if device_type != "cuda" or torch.version.cuda is None:  # ROCm's devices are "cuda" too.
        raise KernelsUnavailableError(
            f"There are no kernels for this {device_type!r} device. "
            "Use the CPU, or an NVIDIA GPU with a CUDA build of torch."
        )
    core = _load_once("cpu")
    core.set_backend("cuda", load(_recipe_for_visible_gpus()).backend)
    return core


def _recipe_for_visible_gpus() -> Recipe:
    recipe = gpu_recipe()
    gpus = architectures.visible_gpus()
    if gpus and not any(architectures.runs_on(recipe.architectures, gpu) for gpu in gpus):
        raise KernelsUnavailableError(
            f"TORCH_CUDA_ARCH_LIST ({';'.join(recipe.architectures)}) leaves out this GPU "
            f"({gpus[0][0]}.{gpus[0][1]}). Add it, or unset the variable."
        )
    if gpus and not architectures.requested():
        # An image built for several architectures must run on each without compiling.
        for built_for in cache.prebuilt_architectures(recipe.name):
            prebuilt = replace(recipe, architectures=built_for)
            is_current = is_intact(cache.library_path(cache.PREBUILT_FOLDER, prebuilt))
            if is_current and all(architectures.runs_on(built_for, gpu) for gpu in gpus):
                return prebuilt
    return recipe


def _warn_once(device_type: str, error: KernelsUnavailableError) -> None:
    with _lock:
        if error in _reported:
            return
        _reported.add(error)
    warnings.warn(
        f"dyrelu_cuda runs its slower PyTorch reference on {device_type}. {error}",
        RuntimeWarning,
        stacklevel=3,
    )
