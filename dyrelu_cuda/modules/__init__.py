"""The activations as `torch.nn` modules."""

from .dyrelu import DyReLUA, DyReLUB, DyReLUC
from .loss_driven import LossDynamicReLU, update_loss
from .max_affine import MaxAffine
from .norm_act import BatchNormAct, GroupNormAct
from .swish import HardSigmoid, HardSwish, LiSHT, Mish, Swish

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
    "update_loss",
]
