"""The error that the loader reports, and whether it is fatal."""

import os


class KernelsUnavailableError(RuntimeError):
    """Kernels cannot be built or loaded. The message gives the cause, then the cure."""

    def __init__(self, message: str, cause: str | None = None) -> None:
        super().__init__(message)
        # The same for all libraries that fail for one reason, even if the message names each.
        self.cause = cause or message


def kernels_are_required() -> bool:
    return os.environ.get("DYRELU_REQUIRE_KERNELS") == "1"
