"""`summary` lists each chain with a reason that is true, counts rightly, and leaves no trace."""

import copy
import sys

import pytest
import torch
from models import build, images
from test_fuse import AWKWARD, Block, mixed
from torch import nn
from torchvision.models.resnet import BasicBlock
from torchvision.ops import SqueezeExcitation

from dyrelu_cuda import BatchNormAct, DyReLUB, fuse, replace_activations, summary


def test_same_chains_before_and_after_fuse():
    model = build(mixed)
    before, after = summary(model, images(4)).chains, summary(fuse(model), images(4)).chains
    assert [chain[:2] for chain in before] == [chain[:2] for chain in after]
    assert [chain.name for chain in after] == ["1", "3.bn1", "3.bn2", "4.bn", "5"]
    assert after[2].stages == ("BatchNorm2d", "residual", "ReLU")
    assert {chain.reason for chain in before} == {"fuse has not been applied"}
    assert all(chain.fused for chain in after)


def hooked(name):
    model = nn.Sequential(nn.BatchNorm2d(3), nn.ReLU())
    model.get_submodule(name).register_forward_hook(lambda *arguments: None)
    return model


class Transposes(Block):
    def forward(self, x):
        return self.act(self.bn(x.mT))


REASONS = {
    "the norm has hooks": lambda: hooked("0"),
    "the activation has hooks": lambda: hooked("1"),
    "GELU has no kernel": AWKWARD["GELU"][0],
    "OwnNorm is not a plain": AWKWARD["norm subclass"][0],
    "`x = self.shortcut(x)`": lambda: AWKWARD["identity shortcut"][0](nn.Softplus()),
    "`y = self.act(x)`": AWKWARD["norm output read again"][0],
    "Decorated.forward is not rewritten": AWKWARD["decorated"][0],
    "forward was replaced on the instance": AWKWARD["patched instance"][0],
    "the residual has another shape": AWKWARD["broadcast residual"][0],
    "neither contiguous nor": Transposes,
    "its gate is not": lambda: SqueezeExcitation(3, 2, scale_activation=nn.Tanh),
}


@pytest.mark.parametrize("reason", REASONS)
def test_reason(reason):
    (chain,) = summary(fuse(build(REASONS[reason])), images(4)).chains
    assert reason in chain.reason


def test_table_and_totals():
    x = images(4)
    model = nn.Sequential(BasicBlock(3, 3), nn.BatchNorm2d(3), nn.GELU()).double()
    result = summary(fuse(replace_activations(model, x, DyReLUB)), x)
    each = sum(parameter.numel() for parameter in DyReLUB(3).parameters())
    assert result.dynamic_layers == [("0.relu", "DyReLUB", each), ("0.relu_1", "DyReLUB", each)]
    assert result.parameters == sum(parameter.numel() for parameter in model.parameters())
    lines = [" ".join(line.split()) for line in str(result).splitlines()]
    assert "0.bn2 BatchNorm2d + residual + DyReLUB fused" in lines
    assert "Chains: 2 fused, 1 left" in lines
    assert f"Kept for backward: {result.saved_bytes:,} bytes" in lines


def test_saved_bytes_count_each_tensor_once_and_no_weights():
    x = images(4)
    model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.ReLU(), nn.Conv2d(3, 3, 1)).double()
    with torch.no_grad():
        assert summary(model, x).saved_bytes == 2 * x.nbytes


def test_chain_module_with_a_hooked_activation_is_left():
    layer = BatchNormAct(nn.BatchNorm2d(3), nn.SiLU()).double()
    layer.act.register_forward_hook(lambda *arguments: None)
    (chain,) = summary(layer, images(4)).chains
    assert chain == ("bn", ("BatchNorm2d", "SiLU"), "the activation has hooks, or is patched")


def test_chain_module_is_listed_without_fuse():
    (chain,) = summary(BatchNormAct(nn.BatchNorm2d(3), nn.SiLU()).double(), images(4)).chains
    assert chain == ("bn", ("BatchNorm2d", "SiLU"), None)


@pytest.mark.parametrize("channels", [3, 5])
def test_no_trace_even_after_an_error(channels):
    model = fuse(
        build(lambda: nn.Sequential(nn.Dropout(inplace=True), nn.BatchNorm2d(channels), mixed()))
    )
    x = images(4)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    profiler = sys.getprofile()
    if channels == 3:
        summary(model, x)
    else:
        with pytest.raises(RuntimeError, match="running_mean"):
            summary(model, x)
    torch.testing.assert_close(
        (model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0
    )
    assert sys.getprofile() is profiler
