"""Fused CPU and CUDA kernels for Dynamic ReLU and the Swish family."""

from . import functional, reference
from .loader import load_extension
from .modules import (
    BatchNormAct,
    DyReLUA,
    DyReLUB,
    DyReLUC,
    GroupNormAct,
    HardSigmoid,
    HardSwish,
    LiSHT,
    LossDynamicReLU,
    MaxAffine,
    Mish,
    Swish,
    update_loss,
)
from .tools import fuse, import_dyrelu, make_dynamic, replace_activations, summary, unfuse

__all__ = [
    "BatchNormAct",
    "DyReLUA",
    "DyReLUB",
    "DyReLUC",
    "GroupNormAct",
    "HardSigmoid",
    "HardSwish",
    "LiSHT",
    "LossDynamicReLU",
    "MaxAffine",
    "Mish",
    "Swish",
    "functional",
    "fuse",
    "import_dyrelu",
    "load_extension",
    "make_dynamic",
    "reference",
    "replace_activations",
    "summary",
    "unfuse",
    "update_loss",
]
