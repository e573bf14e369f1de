"""Where finished libraries are kept, one folder each, and how a module is imported from there.

A library appears under its final name only when it is complete, so loading takes no lock and
writes nothing. A damaged one counts as missing.
"""

import importlib.util
import os
from dataclasses import replace
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path
from types import ModuleType

from torch._appdirs import user_cache_dir

from . import architectures
from .errors import KernelsUnavailableError
from .integrity import is_intact
from .key import cache_key
from .recipe import PACKAGE, Recipe

PREBUILT_FOLDER = PACKAGE / "_prebuilt"


def cache_folder() -> Path:
    """Where JIT builds are kept: under TORCH_EXTENSIONS_DIR, or else torch's default."""
    # This is cpp_extension.get_default_build_root(), whose import would slow every warm load.
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or user_cache_dir(appname="torch_extensions")
    return Path(root).absolute() / "dyrelu_cuda"


def library_path(folder: Path, recipe: Recipe) -> Path:
    """Where in `folder` the library of this recipe is, or would be."""
    label = "-".join((recipe.name, cache_key(recipe), *recipe.architectures))
    return folder / label / f"{recipe.name}.so"


def find(recipe: Recipe) -> Path | None:
    """The recipe's finished library: as setup.py built it, else from the cache."""
    candidates = [library_path(PREBUILT_FOLDER, variant) for variant in _prebuilt(recipe)]
    candidates.append(library_path(cache_folder(), recipe))
    return next(filter(is_intact, candidates), None)


def import_module(library: Path) -> ModuleType:
    name = library.stem
    loader = ExtensionFileLoader(name, str(library))
    try:
        module = importlib.util.module_from_spec(ModuleSpec(name, loader, origin=str(library)))
        loader.exec_module(module)
    except ImportError as error:
        raise does_not_load(library, error) from error
    return module


def does_not_load(library: Path, error: Exception) -> KernelsUnavailableError:
    return KernelsUnavailableError(
        f"{library.stem} does not load ({error}). Delete {library.parent} to have it rebuilt.",
        cause=str(error).replace(str(library), ""),
    )


def _prebuilt(recipe: Recipe) -> list[Recipe]:
    """The variants of this recipe that setup.py may have built, and that would serve."""
    if not recipe.needs_nvcc or architectures.requested():
        return [recipe]
    # An image built for several architectures must run on each without compiling.
    gpus = architectures.visible_gpus()
    labels = (path.parent.name for path in sorted(PREBUILT_FOLDER.glob(f"{recipe.name}-*/*.so")))
    return [
        replace(recipe, architectures=built_for)
        for built_for in (tuple(label.split("-")[2:]) for label in labels)
        if gpus and all(architectures.runs_on(built_for, gpu) for gpu in gpus)
    ]
