"""The models whose checkpoints every release must load. Pickles name the classes in this file.

A release that changes what is stored adds its own file, and leaves the earlier ones:

    PYTHONPATH=. python tests/stored_models.py tests/data/formats/3.pt
"""

import io
import sys

import torch
from timm.layers import BatchNormAct2d
from torch import nn
from torchvision.models.mobilenetv2 import InvertedResidual
from torchvision.models.resnet import BasicBlock

import dyrelu_cuda as dy

SHAPE = (2, 4, 3, 3)


class SharedActivation(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn1, self.bn2, self.act = nn.BatchNorm2d(4), nn.BatchNorm2d(4), nn.SiLU()

    def forward(self, x):
        x = self.act(self.bn1(x))
        return self.act(self.bn2(x)) + x


class HoldsInput(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn, self.act = nn.BatchNorm2d(4), nn.ReLU(inplace=True)

    def forward(self, x):
        x = self.bn(x)
        y = self.act(x)
        return x + y if self.training else y


def dynamic(model, old=nn.ReLU):
    return dy.replace_activations(model, torch.randn(SHAPE), dy.DyReLUB, old=old)


def sequential():
    return nn.Sequential(nn.BatchNorm2d(4), nn.Mish(), nn.Conv2d(4, 4, 1), nn.Hardswish())


MODELS = {
    "dyrelu_a": lambda: dy.DyReLUA(4, lambda_a=0.5),
    "dyrelu_b": lambda: dy.DyReLUB(4, k=3, gate="hard", init_intercepts=(0.1, 0, -0.2), hidden=3),
    "dyrelu_c": lambda: dy.DyReLUC(4, temperature=2.0, divisor=1.5, lambda_b=0.25),
    "swish": dy.Swish,
    "swish_fixed_beta": lambda: dy.Swish(True, beta=-1.7),
    "swish_tensor_beta": lambda: dy.Swish(beta=torch.tensor([0.5, 1, 2, 3])),
    "swish_learnt_beta": lambda: dy.Swish(learnable=True, channels=4),
    "lisht": lambda: dy.LiSHT(learnable=True),
    "hardswish": dy.HardSwish,
    "hardsigmoid": dy.HardSigmoid,
    "mish": dy.Mish,
    "loss_driven": lambda: dy.LossDynamicReLU(0.3, exponential=True),
    "bn_relu6": lambda: dy.BatchNormAct(nn.BatchNorm2d(4), nn.ReLU6()),
    "bn_dyrelu_b": lambda: dy.BatchNormAct(nn.BatchNorm2d(4, momentum=None), dy.DyReLUB(4)),
    "fused_sequential": lambda: dy.fuse(sequential()),
    "fused_block": lambda: dy.fuse(BasicBlock(4, 4)),
    "fused_timm": lambda: dy.fuse(nn.Sequential(BatchNormAct2d(4, act_layer=nn.SiLU))),
    "dynamic_block": lambda: dynamic(BasicBlock(4, 4)),
    "dynamic_fused_block": lambda: dy.fuse(dynamic(BasicBlock(4, 4))),
    "dynamic_fused_shared": lambda: dynamic(dy.fuse(SharedActivation()), nn.SiLU),
    "dynamic_overwriting": lambda: dy.fuse(dynamic(HoldsInput())),
    "dynamic_fused_inverted": lambda: dy.fuse(dynamic(InvertedResidual(4, 4, 1, 2), nn.ReLU6)),
    "dynamic_swish": lambda: dy.DyReLUB(4, base="swish"),
    "recomputing": lambda: dy.fuse(
        dy.make_dynamic(sequential(), torch.randn(SHAPE)), recompute=True
    ),
}


def outputs(model, x):
    """In eval mode, in training, and in eval mode with the statistics that training left."""
    return [model.train(training)(x).detach() for training in (False, True, False)]


def record(make):
    model, x = make(), torch.randn(SHAPE)
    for value in model.state_dict().values():
        value.uniform_(0.25, 1) if value.is_floating_point() else value.fill_(3)
    for parameter in model.parameters():
        parameter.data *= torch.randn_like(parameter).sign()
    torch.save(model, whole := io.BytesIO())
    state = {key: value.clone() for key, value in model.state_dict().items()}
    pickled = torch.frombuffer(bytearray(whole.getvalue()), dtype=torch.uint8)
    return {"pickle": pickled, "state_dict": state, "x": x, "outputs": outputs(model, x)}


if __name__ == "__main__":
    import stored_models  # Or the pickles would name the classes of __main__.

    torch.manual_seed(0)
    torch.save({name: record(make) for name, make in stored_models.MODELS.items()}, sys.argv[1])
