"""`replace_activations` finds the right places, changes no output and leaves no other trace."""

import copy
import logging
import pickle
import random
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from models import (
    MODELS,
    TWO_PAIRS,
    YoloBlock,
    assert_same,
    assert_same_results,
    build,
    fused_calls,
    images,
    import_file,
    import_two_pairs,
    output_in_new_process,
)
from timm.layers import BatchNormAct2d
from timm.models.byobnet import RepVggBlock
from torch import nn
from torchvision.models.resnet import BasicBlock, Bottleneck

from dyrelu_cuda import BatchNormAct, DyReLUA, DyReLUB, Swish, fuse, replace_activations, unfuse


def channels_by_name(model, kind=DyReLUB):
    return {name: m.channels for name, m in model.named_modules() if type(m) is kind}


def make_distinct(model):
    """Move every DY-ReLU away from ReLU, so that calling the wrong one shows."""
    torch.manual_seed(2)
    for module in model.modules():
        if isinstance(module, DyReLUB):
            nn.init.normal_(module.fc2.bias)
    return model


def residual_net():
    return nn.Sequential(nn.Conv2d(3, 8, 1), Bottleneck(8, 2), BatchNormAct2d(8))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def per_channel_swish(channels):
    return Swish(learnable=True, channels=channels)


@pytest.mark.parametrize(
    ("name", "old", "new", "count"),
    [
        slow("resnet18", nn.ReLU, DyReLUB, 17),
        ("mobilenet_v3_large", nn.ReLU, DyReLUA, 11),  # not the 8 in squeeze-and-excitation
        ("retinanet_head", nn.ReLU, DyReLUB, 8),  # one for all pyramid levels
        slow("mobilenet_v2", nn.ReLU6, lambda channels: nn.Hardtanh(0, 6), 35),
        slow("efficientnet_b0", nn.SiLU, per_channel_swish, 33),
        slow("timm_efficientnet_b0", nn.SiLU, per_channel_swish, 33),
        ("timm_mobilevit_xxs", (nn.ReLU, nn.SiLU), per_channel_swish, 25),  # not the 9 in MLPs
        ("yolo_block", nn.SiLU, per_channel_swish, 3),
    ],
)
def test_real_model_keeps_its_results(name, old, new, count):
    stock = build(MODELS[name])
    model, x = copy.deepcopy(stock), images(64)[:2]
    assert replace_activations(model, x, new, old=old) is model
    assert sum(type(module) is type(new(1)) for module in model.modules()) == count
    assert_same_results(model, stock, x)
    assert not model.load_state_dict(stock.state_dict(), strict=False).unexpected_keys


def test_each_call_site_gets_its_own_activation():
    model = make_distinct(replace_activations(build(residual_net), images(4), DyReLUB))
    assert channels_by_name(model) == {"1.relu": 2, "1.relu_1": 2, "1.relu_2": 8, "2.act": 8}
    block, x = model[1], model[0](images(4))
    y = block.relu(block.bn1(block.conv1(x)))
    y = block.relu_1(block.bn2(block.conv2(y)))
    assert_same([block(x)], [block.relu_2(block.bn3(block.conv3(y)) + x)])


def test_shared_activation_is_split_and_other_entry_points_use_the_replacement():
    model = make_distinct(replace_activations(build(YoloBlock), images(4), DyReLUB, old=nn.SiLU))
    assert channels_by_name(model) == {"stem.act": 8, "narrow.act": 4, "wide.act": 8}
    assert model.stem.act is not model.wide.act
    x = images(4)
    assert_same([model.stem.forward_fuse(x)], [model.stem.act(model.stem.conv(x))])


def test_reparameterised_block_keeps_its_trained_activation():
    block = build(lambda: RepVggBlock(3, 3)).eval()
    make_distinct(replace_activations(block, images(4), DyReLUB))
    assert channels_by_name(block) == {"act": 3}
    x = images(4)
    expected = block(x)
    block.reparameterize()
    assert_same([block(x)], [expected])


def test_fuse_before_or_after_gives_the_same_model():
    x = images(4)
    plain = make_distinct(replace_activations(build(residual_net), x, DyReLUB))
    before = replace_activations(fuse(build(residual_net)), x, DyReLUB)
    before.load_state_dict(plain.state_dict(), strict=True)
    for model in (before, fuse(copy.deepcopy(plain))):
        assert list(model.state_dict()) == list(plain.state_dict())
        assert fused_calls(model, x) == 4
        assert_same_results(model, copy.deepcopy(plain), x)


def test_unfuse_keeps_the_numbered_activations():
    x = images(4)
    plain = make_distinct(replace_activations(build(residual_net), x, DyReLUB))
    unfused = unfuse(fuse(copy.deepcopy(plain)))
    assert type(unfused[1]) is Bottleneck
    assert fused_calls(unfused, x) == 0
    assert_same_results(unfused, plain, x)


def test_what_would_skip_numbered_activations_raises():
    block = replace_activations(BasicBlock(3, 3).double(), images(4), DyReLUB)
    with pytest.raises(RuntimeError, match=r"trace nn\.Sequential\(module\)"):
        torch.fx.symbolic_trace(block)
    with pytest.raises(RuntimeError, match=r"use torch\.jit\.trace"):
        torch.jit.script(block)
    with (
        mock.patch.object(BasicBlock, "forward", lambda self, x: self.relu(x)),
        pytest.raises(RuntimeError, match=r"BasicBlock\.forward has changed"),
    ):
        block(images(4))


def test_source_that_was_edited_and_reloaded_is_read_again(tmp_path, monkeypatch):
    for text in (TWO_PAIRS, TWO_PAIRS.replace("self.bn2(x)", "self.bn2(-x)")):
        model = build(import_file(tmp_path / "model.py", text, monkeypatch).TwoPairs)
        assert len(channels_by_name(replace_activations(model, images(4), DyReLUB))) == 2


def test_many_independent_branches(tmp_path, monkeypatch):
    """Following each path through these would never end."""
    branches = "".join(f"        if len(x) == {n}: x = self.relu(x)\n" for n in range(60))
    text = TWO_PAIRS[: TWO_PAIRS.index("        x = self.relu")] + branches + "        return x\n"
    model = build(import_file(tmp_path / "model.py", text, monkeypatch).TwoPairs)
    assert channels_by_name(replace_activations(model, images(4), DyReLUB)) == {"relu_4": 3}


def test_warning_only_where_a_larger_example_would_help():
    def make():
        excitation = [nn.AdaptiveAvgPool2d(1), nn.Conv2d(3, 3, 1), nn.ReLU()]
        return build(
            lambda: after_conv(
                nn.ReLU(), nn.MaxPool2d(4), nn.Conv2d(3, 3, 1), nn.ReLU(), *excitation
            )
        )

    with pytest.warns(UserWarning, match="left 1 activations, from 4 on.*larger example_input"):
        replace_activations(make(), images(4), DyReLUB)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert set(channels_by_name(replace_activations(make(), images(8), DyReLUB))) == {"1", "4"}


def test_replacing_again_keeps_the_names():
    model = replace_activations(build(residual_net), images(4), DyReLUB)
    names = channels_by_name(model)
    replace_activations(model, images(4), DyReLUA, old=DyReLUB)
    assert channels_by_name(model, DyReLUA) == names


def test_copies_saved_models_and_graphs_call_the_same_activations(tmp_path):
    x = images(4)
    model = make_distinct(replace_activations(build(residual_net), x, DyReLUB)).eval()
    expected = [model(x)]
    assert_same([copy.deepcopy(model)(x)], expected)
    assert_same([output_in_new_process(model, x, tmp_path)], expected)
    assert_same([torch.compile(model, fullgraph=True, backend="aot_eager")(x)], expected)
    assert_same([torch.fx.symbolic_trace(model)(x)], expected)
    assert_same([torch.export.export(model, (x,)).module()(x)], expected)


def test_saved_model_fails_clearly_where_the_source_is_missing(tmp_path, monkeypatch):
    model = build(import_two_pairs(tmp_path / "a.py", monkeypatch))
    saved = pickle.dumps(replace_activations(model, images(4), DyReLUB))
    import_two_pairs(tmp_path / "b.py", monkeypatch, keep_source=False)
    with pytest.raises(RuntimeError, match=r"2 calls of self\.relu.*two_pairs is missing"):
        pickle.loads(saved)


def test_call_sites_without_source_are_left_rather_than_shared(tmp_path, monkeypatch, caplog):
    model = build(import_two_pairs(tmp_path / "a.py", monkeypatch, keep_source=False))
    with caplog.at_level(logging.INFO, logger="dyrelu_cuda"):
        replace_activations(model, images(4), DyReLUB)
    assert type(model.relu) is nn.ReLU
    assert "left relu: it is called from several places" in caplog.text
    assert caplog.records[-1].levelno == logging.WARNING


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 1)
        self.relu = nn.ReLU(inplace=True)


class DiscardsResult(Block):
    def forward(self, x):
        x = self.conv(x)
        self.relu(x)
        return x


class ReadsOverwrittenView(Block):
    def forward(self, x):
        x = self.conv(x)
        view = x[:, :1]
        return self.relu(self.relu(x) - view / 2)


class ReadsOnlyShape(Block):
    def forward(self, x):
        x = self.conv(x)
        return self.relu(x).reshape(x.size(0), x.shape[1], -1)


class ReadsInTraining(Block):
    def forward(self, x):
        x = self.conv(x)
        kept = x if self.training else 0
        x = self.relu(x)
        return x + kept


class ReadsForOtherData(Block):
    def forward(self, x):
        y = self.conv(x)
        z = self.relu(y) * 2
        return z + y if x.requires_grad else z


class ReadsInTorchScript(Block):
    def forward(self, x):
        x = self.conv(x)
        return torch.jit.CompilationUnit("def add(a, b): return a + b\n").add(self.relu(x), x)


class EditsInputLater(Block):
    def __init__(self):
        super().__init__()
        self.relu.inplace = False

    def forward(self, x):
        x = self.conv(x)
        x += self.relu(x) * 2
        return x


class NormalisesTokens(Block):
    """As LeViT does."""

    def __init__(self):
        super().__init__()
        self.bn = nn.BatchNorm1d(3)

    def forward(self, x):
        tokens = self.conv(x).flatten(2).transpose(1, 2)
        return self.relu(self.bn(tokens.flatten(0, 1)).reshape_as(tokens))


class ReadsAttribute(Block):
    def forward(self, x):
        return self.relu(self.conv(x)) * self.relu.inplace


class LoopsOverChannelCounts(Block):
    def forward(self, x):
        return torch.cat([self.relu(part.clone()) for part in self.conv(x).split(2, dim=1)], dim=1)


class BranchesOnMode(Block):
    def forward(self, x):
        x = self.conv(x)
        if self.training:
            x = x + self.relu(x[:, :1].clone())
        return self.relu(x)


class EitherOr(Block):
    def forward(self, x):
        if self.training:
            x = self.conv(x) + 1
            x = self.relu(x)
        else:
            x = self.relu(self.conv(x))
        return x * 2


class CallsHelpers(Block):
    def __init__(self):
        super().__init__()
        self.relu_1 = nn.Tanh()

    def forward(self, x):
        return self.relu_1(self.relu(self.narrow(x)))

    def narrow(self, x):
        return self.relu(self.conv(x))[:, :2] - 0.1


class Tokens(nn.Module):
    """Dimension 1 counts tokens, here as many as there are features."""

    def __init__(self, layer):
        super().__init__()
        self.conv = nn.Conv2d(3, 16, 1)
        self.layer = layer
        self.relu = nn.ReLU()

    def forward(self, x):
        tokens = self.relu(self.conv(x)).flatten(2).transpose(1, 2)
        return self.relu(self.layer(tokens).reshape(-1, 4, 4, 16) * 2)


class OwnReLU(nn.ReLU):
    def forward(self, x):
        return super().forward(x) + 1


def after_conv(*layers):
    return nn.Sequential(nn.Conv2d(3, 3, 1), *layers)


def hooked():
    model = after_conv(nn.ReLU())
    model[1].register_forward_hook(lambda module, inputs, y: y + 1)
    return model


def shared_in_sequential():
    relu = nn.ReLU()
    return after_conv(relu, nn.Conv2d(3, 5, 1), relu)


AWKWARD = {
    "result discarded": (DiscardsResult, {}, "relies on it overwriting"),
    "overwritten view": (ReadsOverwrittenView, {"relu_1": 3}, "relies on it overwriting"),
    "shape read": (ReadsOnlyShape, {"relu": 3}, "replaced relu with DyReLUB"),
    "read in training": (ReadsInTraining, {"relu": 3}, "replaced relu with"),
    "read for other data": (ReadsForOtherData, {"relu": 3}, "replaced relu with"),
    "read in TorchScript": (ReadsInTorchScript, {}, "relies on it overwriting"),
    "input edited later": (EditsInputLater, {"relu": 3}, "replaced relu with"),
    "normalised tokens": (NormalisesTokens, {}, "sees tokens"),
    "pixel shuffle": (
        lambda: nn.Sequential(nn.Conv2d(3, 8, 1), nn.PixelShuffle(2), nn.ReLU()),
        {"2": 2},
        "replaced 2",
    ),
    "attribute read": (ReadsAttribute, {}, "reads its attributes"),
    "loop": (LoopsOverChannelCounts, {}, "several channel counts"),
    "training branch": (BranchesOnMode, {"relu_1": 3}, "does not reach"),
    "either-or": (EitherOr, {"relu": 3}, "replaced relu with"),
    "helpers, name taken": (CallsHelpers, {"relu": 2, "relu_2": 3}, "replaced relu_2"),
    "Linear": (lambda: Tokens(nn.Linear(16, 16)), {"relu": 16}, "follows Linear"),
    "LayerNorm": (lambda: Tokens(nn.LayerNorm(16)), {"relu": 16}, "follows Linear"),
    "pooled": (lambda: after_conv(nn.AdaptiveAvgPool2d(1), nn.ReLU()), {}, "one position"),
    "subclass": (lambda: after_conv(OwnReLU()), {}, "its own forward"),
    "hook": (hooked, {}, "hooks"),
    "shared": (shared_in_sequential, {"1": 3, "3": 5}, "replaced 3"),
    "BatchNormAct": (lambda: BatchNormAct(nn.BatchNorm2d(3), nn.ReLU()), {"act": 3}, "replaced"),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_model(name, caplog):
    make, replaced, logged = AWKWARD[name]
    stock, model, x = build(make), build(make), images(4)
    with caplog.at_level(logging.INFO, logger="dyrelu_cuda"):
        replace_activations(model, x, DyReLUB)
    assert channels_by_name(model) == replaced
    assert logged in caplog.text
    assert_same_results(copy.deepcopy(model), stock, x)


def test_overwritten_input_that_leaves_the_model_inside_an_object():
    class Wraps(Block):
        def forward(self, x):
            x = self.conv(x)
            return SimpleNamespace(features=x, total=self.relu(x).sum())

    assert type(replace_activations(build(Wraps), images(4), DyReLUB).relu) is nn.ReLU


def test_script_module_inside_the_model_is_left_working():
    scripted = torch.jit.script(BasicBlock(3, 3))
    model = replace_activations(nn.Sequential(scripted, nn.ReLU()).double(), images(4), DyReLUB)
    assert channels_by_name(model) == {"1": 3}
    assert scripted.bn1.training
    assert scripted.bn1.num_batches_tracked == 0


def test_where_gets_the_name_and_the_old_module():
    model, asked = build(residual_net), {}

    def where(name, module):
        asked[name] = type(module)
        return name.startswith("2.")

    replace_activations(model, images(4), DyReLUB, where=where)
    assert asked == {"1.relu": nn.ReLU, "2.act": nn.ReLU}
    assert channels_by_name(model) == {"2.act": 8}
    assert type(model[1]) is Bottleneck


def test_tuple_is_unpacked():
    class TwoInputs(Block):
        def forward(self, x, scale):
            return self.relu(x * scale)

    model = replace_activations(TwoInputs(), (torch.randn(1, 5, 7), 2.0), DyReLUB)
    assert channels_by_name(model) == {"relu": 5}


@pytest.mark.parametrize(
    ("device", "dtype", "autocast"),
    [("cpu", torch.bfloat16, False), ("cpu", torch.float32, True), ("meta", torch.float64, False)],
)
def test_new_modules_match_the_model(device, dtype, autocast):
    model = after_conv(nn.ReLU(inplace=True)).to(device, dtype).eval()
    with torch.autocast("cpu", enabled=autocast):
        replace_activations(model, torch.ones(1, 3, 4, 4, device=device, dtype=dtype), DyReLUB)
    assert {(p.device.type, p.dtype) for p in model[1].parameters()} == {(device, dtype)}
    assert not model[1].training


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.cache = {"seen": []}
        self.gain = nn.Parameter(torch.ones(()))
        self.total = nn.Buffer(torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.total += 1
        self.gain.data *= 2
        self.cache["seen"].append(x)
        return x.add_(torch.rand_like(x) * random.random())


def test_trial_run_leaves_no_trace():
    model = nn.Sequential(Stateful(), BasicBlock(3, 3), nn.Dropout()).double()
    model[1].bn2.eval()
    x = images(4)
    modes = {name: module.training for name, module in model.named_modules()}
    state, x_before, total = copy.deepcopy(model.state_dict()), x.clone(), model[0].total
    torch_state, python_state = torch.get_rng_state(), random.getstate()

    replace_activations(model, x, lambda channels: nn.ELU())

    assert type(model[1].relu_1) is nn.ELU
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert random.getstate() == python_state
    assert torch.equal(x, x_before)
    assert (model[0].calls, model[0].cache) == (0, {"seen": []})
    assert model[0].total is total
    assert {name: model.get_submodule(name).training for name in modes} == modes
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def fails_on_wide_maps(channels):
    if channels == 8:
        raise ValueError("too wide")
    return DyReLUB(channels)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"example_input": torch.ones(1, 5, 4, 4).double()}, RuntimeError, "channels"),
        ({"new": fails_on_wide_maps}, ValueError, "too wide"),
        ({"new": lambda channels: None}, TypeError, "must return a module, got NoneType"),
        ({"new": nn.ReLU()}, TypeError, "new must make a module"),
        ({"old": nn.ReLU()}, TypeError, "old must be a module type"),
        ({"old": nn.SiLU}, ValueError, "no SiLU.*'BatchNorm2d', 'Conv2d', 'Identity', 'ReLU'"),
        ({"model": None}, TypeError, "got NoneType"),
        ({"model": nn.Sequential(nn.LazyConv2d(3, 1), nn.ReLU())}, ValueError, "run it once"),
    ],
)
def test_failure_leaves_the_model_as_it_was(arguments, error, message):
    model = build(residual_net)

    def snapshot():
        return [(name, m, type(m), m.training) for name, m in model.named_modules()]

    before = snapshot()
    with pytest.raises(error, match=message):
        replace_activations(
            **{"model": model, "example_input": images(4), "new": DyReLUB, **arguments}
        )
    assert snapshot() == before
    assert_same_results(model, build(residual_net), images(4))
