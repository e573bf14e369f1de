"""Keeps a checksum beside each library: mapping one that was cut short kills with SIGBUS."""

import hashlib
from pathlib import Path


def publish(built: Path, library: Path) -> None:
    """Moves a finished library into place. A process that has mapped the old one keeps it."""
    library.parent.mkdir(exist_ok=True)
    _checksum_path(library).write_bytes(_checksum(built))
    built.replace(library)


def is_intact(library: Path) -> bool:
    """Whether the library exists, and is as it was published."""
    try:
        return _checksum_path(library).read_bytes() == _checksum(library)
    except OSError:
        return False


def _checksum_path(library: Path) -> Path:
    return library.with_suffix(".sha256")


def _checksum(library: Path) -> bytes:
    return hashlib.sha256(library.read_bytes()).hexdigest().encode()
