"""Keeps one finished library per cache key, and imports it.

A library appears under its final name only when it is complete, so loading takes no lock and
writes nothing. A damaged one counts as missing.
"""

import importlib.util
import os
import shutil
import sys
import tempfile
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path
from types import ModuleType

from torch._appdirs import user_cache_dir

from .compiler import compile_library
from .disk import FULL_DISK_ERRORS, compilers_temporary_folder
from .errors import KernelsUnavailableError
from .integrity import is_intact, publish
from .key import cache_key
from .recipe import PACKAGE, Recipe

PREBUILT_FOLDER = PACKAGE / "_prebuilt"


def cache_folder() -> Path:
    """Where JIT builds are kept: under TORCH_EXTENSIONS_DIR, or else torch's default."""
    # This is cpp_extension.get_default_build_root(), whose import would slow every warm load.
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or user_cache_dir(appname="torch_extensions")
    return Path(root).absolute() / "dyrelu_cuda"


def load(recipe: Recipe) -> ModuleType:
    """Imports the recipe's module: as setup.py built it, else from the cache, built if need be."""
    try:
        library = library_path(PREBUILT_FOLDER, recipe)
        if not is_intact(library):
            library = _cached_library(recipe)
    except OSError as error:
        raise _explain(error, cache_folder()) from error
    return _import_library(recipe.name, library)


def library_path(folder: Path, recipe: Recipe) -> Path:
    """Where in `folder` the library of this recipe is, or would be."""
    label = "-".join((recipe.name, cache_key(recipe), *recipe.architectures))
    return folder / label / f"{recipe.name}.so"


def prebuilt_architectures(name: str) -> list[tuple[str, ...]]:
    """The GPU architectures of each library of this name that setup.py built."""
    return [tuple(path.name.split("-")[2:]) for path in sorted(PREBUILT_FOLDER.glob(f"{name}-*"))]


def build_into(folder: Path, recipe: Recipe) -> Path:
    """Compiles the recipe and publishes its library in `folder`, one caller at a time."""
    library = library_path(folder, recipe)
    label = library.parent.name
    # A killed build leaves its folder behind, maybe with compilers still writing to it.
    for abandoned in folder.glob(f"{label}.build-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(
        prefix=f"{label}.build-", dir=folder, ignore_cleanup_errors=True
    ) as scratch:
        built = compile_library(recipe, Path(scratch), log=folder / f"{label}.log")
        if library_path(folder, recipe) != library:
            raise KernelsUnavailableError(
                f"The sources of {recipe.name} changed while they were being compiled. Run again."
            )
        publish(built, library)
    return library


def _cached_library(recipe: Recipe) -> Path:
    folder = cache_folder()
    library = library_path(folder, recipe)
    if is_intact(library):
        return library

    import filelock  # Not at the top: it is slow to import, and only a build needs it.

    folder.mkdir(parents=True, exist_ok=True)
    # The system releases this lock when its holder dies, which torch's own did not before 2.14.
    lock = filelock.FileLock(f"{library.parent}.lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        print(f"dyrelu_cuda: waiting for another build of {recipe.name}", file=sys.stderr)
        lock.acquire()
    try:
        return library if is_intact(library) else build_into(folder, recipe)
    finally:
        lock.release()


def _explain(error: OSError, folder: Path) -> KernelsUnavailableError:
    if error.errno in FULL_DISK_ERRORS:
        return KernelsUnavailableError(
            f"A disk is full ({error.strerror}). Free some space in {folder} and "
            f"{compilers_temporary_folder()}, or move them with TORCH_EXTENSIONS_DIR and TMPDIR."
        )
    return KernelsUnavailableError(
        f"Kernels cannot be built in {folder} ({error}). "
        "Set TORCH_EXTENSIONS_DIR to a writable folder."
    )


def _import_library(name: str, library: Path) -> ModuleType:
    loader = ExtensionFileLoader(name, str(library))
    try:
        module = importlib.util.module_from_spec(ModuleSpec(name, loader, origin=str(library)))
        loader.exec_module(module)
    except ImportError as error:
        raise KernelsUnavailableError(
            f"{name} does not load ({error}). Delete {library.parent} to have it rebuilt."
        ) from error
    return module
