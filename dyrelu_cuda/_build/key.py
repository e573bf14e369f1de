"""The cache key: a digest of everything that a binary depends on.

It holds no absolute path, so that a binary built by setup.py is found after installation, and
nothing about the compiler, so that a finished binary loads where there is none.
"""

import functools
import hashlib
import re
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import torch

from .recipe import Recipe

_INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


def cache_key(recipe: Recipe) -> str:
    facts = (
        recipe.name,
        recipe.flags,  # These name the instruction set.
        recipe.link_flags,
        recipe.nvcc_flags,
        recipe.architectures,
        len(recipe.sources),
        [(path.name, digest) for path, digest in input_digests(recipe).items()],
        recipe.is_extension and (str(torch.__version__), torch.version.git_version),
        (recipe.is_extension or recipe.needs_nvcc) and torch.version.cuda,
        EXTENSION_SUFFIXES[0],  # Python's ABI, the processor and the system.
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def input_digests(recipe: Recipe) -> dict[Path, str]:
    """The digest of each source, and of each file that those include, transitively."""
    pending = [source.resolve() for source in recipe.sources]
    digests: dict[Path, str] = {}
    while pending:
        path = pending.pop()
        if path not in digests:
            status = path.stat()
            version = (status.st_ctime_ns, status.st_size)
            digests[path], included = _scan(path, version, recipe.include_dirs)
            pending += included
    return digests


@functools.cache
def _scan(
    path: Path, version: tuple[int, int], include_dirs: tuple[Path, ...]
) -> tuple[str, list[Path]]:
    """A file's digest and the files it includes. Many libraries share it: read each version once."""
    content = path.read_bytes()
    candidates = (
        folder / name.decode()
        for name in _INCLUDE.findall(content)
        for folder in (path.parent, *include_dirs)
    )
    included = [candidate.resolve() for candidate in candidates if candidate.is_file()]
    return hashlib.sha256(content).hexdigest(), included
