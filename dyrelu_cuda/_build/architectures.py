"""Which GPU architectures to compile for, in the notation of TORCH_CUDA_ARCH_LIST."""

import os
import re
from collections.abc import Collection, Iterable

import torch

from .errors import KernelsUnavailableError

Capability = tuple[int, int]

_NOTATION = re.compile(r"(?P<major>\d+)\.(?P<minor>\d)(?P<variant>[af]?)(?P<ptx>\+PTX)?")
_FAMILIES = {
    "Pascal": "6.0 6.1+PTX",
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
}


def cuda_is_wanted() -> bool:
    """Whether torch has CUDA, and there is a GPU or a list of architectures to compile for."""
    return torch.version.cuda is not None and bool(requested() or torch.cuda.is_available())


def gpu_architectures() -> tuple[str, ...]:
    """Those of TORCH_CUDA_ARCH_LIST, else those of the visible GPUs, such as `("8.0", "9.0")`."""
    return requested() or tuple(sorted({f"{major}.{minor}" for major, minor in visible_gpus()}))


def requested() -> tuple[str, ...]:
    """The entries of TORCH_CUDA_ARCH_LIST, with family names spelt out."""
    words = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    entries = {entry for word in words for entry in _FAMILIES.get(word, word).split()}
    return tuple(sorted(entries - {"native"}))


def visible_gpus() -> list[Capability]:
    """The compute capability of each NVIDIA GPU that torch can use."""
    if torch.version.cuda is None or not torch.cuda.is_available():  # ROCm answers as "cuda" too.
        return []
    return [torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())]


def check_request_covers_a_gpu() -> None:
    """Refuses a TORCH_CUDA_ARCH_LIST whose binaries no visible GPU could run."""
    entries, gpus = requested(), visible_gpus()
    if entries and gpus and not any(runs_on(entries, gpu) for gpu in gpus):
        raise KernelsUnavailableError(
            f"TORCH_CUDA_ARCH_LIST ({';'.join(entries)}) leaves out this GPU "
            f"({gpus[0][0]}.{gpus[0][1]}). Add it, or unset the variable."
        )


def runs_on(architectures: Iterable[str], gpu: Capability) -> bool:
    """Whether a binary for these architectures holds code that this GPU can run."""
    for entry in map(_parse, architectures):
        target = _capability(entry)
        if entry["variant"] == "a":
            compatible = target == gpu
        else:
            crosses_generations = bool(entry["ptx"]) and not entry["variant"]
            compatible = target <= gpu and (target[0] == gpu[0] or crosses_generations)
        if compatible:
            return True
    return False


def gencode_flags(architectures: Iterable[str], supported: Collection[Capability]) -> list[str]:
    """The flags for an nvcc that supports these capabilities.

    torch would drop its own if any other flag contained "arch".
    """
    flags = []
    for architecture in architectures:
        entry = _nearest_supported(_parse(architecture), supported)
        number = entry["major"] + entry["minor"] + entry["variant"]
        flags.append(f"-gencode=arch=compute_{number},code=sm_{number}")
        if entry["ptx"]:
            flags.append(f"-gencode=arch=compute_{number},code=compute_{number}")
    return list(dict.fromkeys(flags))


def _nearest_supported(entry: re.Match[str], supported: Collection[Capability]) -> re.Match[str]:
    """A GPU that nvcc does not know gets an older one's PTX, which the driver compiles."""
    wanted = _capability(entry)
    if wanted in supported:
        return entry
    older = [capability for capability in supported if capability < wanted]
    if not older:
        raise KernelsUnavailableError(
            f"This CUDA toolkit no longer supports architecture {entry[0]}. Take it out of "
            "TORCH_CUDA_ARCH_LIST, or install a torch and a toolkit for an older CUDA."
        )
    major, minor = max(older)
    return _parse(f"{major}.{minor}+PTX")


def _capability(entry: re.Match[str]) -> Capability:
    return int(entry["major"]), int(entry["minor"])


def _parse(architecture: str) -> re.Match[str]:
    entry = _NOTATION.fullmatch(architecture)
    if entry is None:
        raise KernelsUnavailableError(
            f"{architecture!r} is not a GPU architecture. "
            'Unset TORCH_CUDA_ARCH_LIST, or set it to a list such as "8.0;9.0+PTX".'
        )
    return entry
