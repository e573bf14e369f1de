"""Runs a build tool, and finds the cause of a failure in what it printed."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .disk import raise_if_full

_ERROR_LINE = re.compile(
    r"^.*(\berror ?:|\bfatal +:|cannot find -l|undefined (symbol|reference)).*$", re.MULTILINE
)


@dataclass(frozen=True)
class Failure:
    status: int
    output: str

    @property
    def cause(self) -> str:
        error = _ERROR_LINE.search(self.output)
        return error[0].strip() if error else f"exit status {self.status}"


@dataclass(frozen=True)
class Command:
    """A program's arguments, the variables to add to its environment, and its input."""

    arguments: Sequence[str | Path]
    variables: Mapping[str, str] = field(default_factory=dict)
    stdin: str = ""

    def run(self, folder: Path) -> Failure | None:
        """Runs in `folder`. A full disk is an OSError, so that the tool is not blamed."""
        result = subprocess.run(
            self.arguments,
            input=self.stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=folder,
            env={**os.environ, **self.variables, "LC_ALL": "C"},  # Messages are read in English.
            errors="replace",
            check=False,
        )
        if result.returncode == 0:
            return None
        raise_if_full(result.stdout)
        return Failure(result.returncode, result.stdout)
