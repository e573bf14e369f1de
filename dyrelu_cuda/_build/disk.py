"""Recognises a full disk, whether Python or a compiler ran into it."""

import errno
import os
import shutil
from pathlib import Path

FULL_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT)
_TOO_FEW_BYTES = 2**20


def compilers_temporary_folder() -> Path:
    """Not tempfile's, which passes over a full folder where a compiler does not."""
    return Path(os.environ.get("TMPDIR") or "/tmp")


def raise_if_full(output: str) -> None:
    """Raises the OSError behind a failed compiler's output, if that was a full disk."""
    for code in FULL_DISK_ERRORS:
        if os.strerror(code) in output:
            raise OSError(code, os.strerror(code))
    # nvcc gives no reason when it cannot write even its first temporary file.
    folder = compilers_temporary_folder()
    if folder.is_dir() and shutil.disk_usage(folder).free < _TOO_FEW_BYTES:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
