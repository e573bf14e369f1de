"""Compiles recipes into a folder, several at a time, and explains each failure."""

import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from .cache import library_path
from .commands import compile_command
from .disk import FULL_DISK_ERRORS, compilers_temporary_folder
from .errors import KernelsUnavailableError
from .integrity import is_intact, publish
from .process import Failure
from .recipe import Recipe

Outcome = Path | KernelsUnavailableError


def build_into(folder: Path, recipes: Sequence[Recipe]) -> dict[Recipe, Outcome]:
    """Each recipe's library in `folder`, or why there is none. They start in the order given."""
    if not recipes:
        return {}
    notice = _Notice(recipes, folder)

    def attempt(recipe: Recipe) -> Outcome:
        try:
            return _build(recipe, folder, notice)
        except KernelsUnavailableError as error:
            return error
        except OSError as error:
            return _explain_os_error(error, folder)

    with ThreadPoolExecutor(_job_count()) as pool:
        return dict(zip(recipes, pool.map(attempt, recipes), strict=True))


class _Notice:
    """Tells the user why the call is slow, in one line for all the recipes."""

    def __init__(self, recipes: Sequence[Recipe], folder: Path) -> None:
        others = f" and {len(recipes) - 1} more" if len(recipes) > 1 else ""
        self._subject = f"{recipes[0].name}{others}, once, in {folder}"
        self._shown = threading.Lock()

    def show(self, activity: str) -> None:
        if self._shown.acquire(blocking=False):
            print(f"dyrelu_cuda: {activity} {self._subject}", file=sys.stderr)


def _job_count() -> int:
    requested = os.environ.get("MAX_JOBS", "")
    if requested.isdigit() and int(requested) > 0:
        return int(requested)
    # A job on a cluster may be allowed only a few of its machine's cores.
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _build(recipe: Recipe, folder: Path, notice: _Notice) -> Path:
    library = library_path(folder, recipe)
    folder.mkdir(parents=True, exist_ok=True)
    with _exclusively(library, notice):
        if not is_intact(library):
            _compile(recipe, library, notice)
    return library


@contextmanager
def _exclusively(library: Path, notice: _Notice) -> Iterator[None]:
    import filelock  # Not at the top: it is slow to import, and only a build needs it.

    # The system releases this lock when its holder dies, which torch's own did not before 2.14.
    lock = filelock.FileLock(f"{library.parent}.lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        notice.show("waiting for another process to compile")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _compile(recipe: Recipe, library: Path, notice: _Notice) -> None:
    folder, label = library.parent.parent, library.parent.name
    # A killed build leaves its folder behind, maybe with compilers still writing to it.
    for abandoned in folder.glob(f"{label}.build-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(
        prefix=f"{label}.build-", dir=folder, ignore_cleanup_errors=True
    ) as scratch:
        command = compile_command(recipe, Path(scratch))
        notice.show("compiling")
        if failure := command.run(Path(scratch)):
            log = folder / f"{label}.log"
            log.write_text(failure.output, errors="replace")
            raise _explain_failure(failure, recipe, log)
        if library_path(folder, recipe) != library:
            raise KernelsUnavailableError(
                "The kernels' sources changed while they were being compiled. Run again."
            )
        publish(Path(scratch, library.name), library)


def _explain_failure(failure: Failure, recipe: Recipe, log: Path) -> KernelsUnavailableError:
    cure = (
        "set CUDA_HOME to another toolkit, or CC to a compiler that this nvcc supports"
        if recipe.needs_nvcc
        else "set CXX to a recent GCC or Clang with OpenMP"
    )
    return KernelsUnavailableError(
        f"Compiling {recipe.name} failed ({failure.cause}). "
        f"Read {log}; if the compiler is at fault, {cure}.",
        cause=failure.cause,
    )


def _explain_os_error(error: OSError, folder: Path) -> KernelsUnavailableError:
    if error.errno in FULL_DISK_ERRORS:
        return KernelsUnavailableError(
            f"A disk is full ({error.strerror}). Free some space in {folder} and "
            f"{compilers_temporary_folder()}, or move them with TORCH_EXTENSIONS_DIR and TMPDIR."
        )
    return KernelsUnavailableError(
        f"Kernels cannot be built in {folder} ({error}). "
        "Set TORCH_EXTENSIONS_DIR to a writable folder.",
        cause=error.strerror,
    )
