"""`fuse` changes no result and no key, on real models and on awkward ones."""

import copy
import linecache
import logging
import pickle
import re
import sys
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from models import (
    MODELS,
    TWO_PAIRS,
    YoloBlock,
    YoloConv,
    assert_same,
    assert_same_results,
    build,
    fused_calls,
    images,
    import_two_pairs,
    output_in_new_process,
)
from timm.layers import BatchNormAct2d, convert_sync_batchnorm
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import fuse_conv_bn_eval, parametrize
from torch.utils.checkpoint import checkpoint
from torchvision.models.resnet import BasicBlock

from dyrelu_cuda import BatchNormAct, DyReLUB, DyReLUC, HardSwish, Mish, Swish, fuse

# Fused pairs, and lone activations that become ours.
COUNTS = {
    "mobilenet_v2": (35, 0),
    "mobilenet_v3_large": (31, 1),
    "efficientnet_b0": (33, 16),
    "resnet18": (9, 0),
    "retinanet_head": (8, 0),
    "timm_efficientnet_b0": (49, 16),
    "timm_mobilevit_xxs": (32, 9),
    "yolo_block": (3, 0),
}


def stock_and_fused(make):
    stock = build(make)
    return stock, fuse(copy.deepcopy(stock))


def mixed():
    """One pair of each kind: Sequential, statements, a nested call, timm's."""
    return nn.Sequential(
        nn.Conv2d(3, 4, 1),
        nn.BatchNorm2d(4),
        nn.Hardswish(inplace=True),
        BasicBlock(4, 4),
        YoloConv(4, 4),
        BatchNormAct2d(4),
        nn.Conv2d(4, 4, 1),
        nn.Mish(inplace=True),
    )


@pytest.mark.parametrize("name", MODELS)
def test_real_model_keeps_its_results_and_checkpoints(name):
    stock, fused = stock_and_fused(MODELS[name])
    pairs, lone = COUNTS[name]
    calls_per_pair = 3 if name == "retinanet_head" else 1
    assert fused_calls(fused, images()) == pairs * calls_per_pair
    assert sum(isinstance(m, Swish | HardSwish | Mish) for m in fused.modules()) == lone
    assert_same_results(fused, stock, images())
    assert list(fused.state_dict()) == list(stock.state_dict())
    fused.load_state_dict(stock.state_dict(), strict=True)
    stock.load_state_dict(fused.state_dict(), strict=True)


@pytest.mark.parametrize("name", MODELS)
def test_twenty_sgd_steps_follow_the_stock_loss(name):
    histories = []
    for model in stock_and_fused(MODELS[name]):
        torch.manual_seed(1)
        x, labels = images(64)[:2], torch.arange(2)
        # At 1e-5, stock MobileNetV2 already turns input noise of 1e-15 into a different loss.
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-6, momentum=0.5)
        losses = []
        for _ in range(20):
            torch.manual_seed(2)  # one dropout pattern, so that small steps lower the loss
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x).flatten(1), labels)
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        histories.append(losses)
    assert histories[0][-1] < histories[0][0] - 1e-6  # far more than the tolerance below
    assert_same(histories[1], histories[0])


def test_docs_state_the_counts():
    page = (Path(__file__).parents[1] / "docs" / "models.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\|[^|]+\| (\d+) \| (\d+) \|$", page, flags=re.MULTILINE)
    assert [(int(pairs), int(lone)) for pairs, lone in rows] == list(COUNTS.values())


def test_model_keeps_its_identity_parameters_and_attributes():
    model = build(mixed).eval()
    model[3].note = "mine"
    parameters, block, children = list(model.parameters()), model[3], list(model)
    assert fuse(model) is model
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert list(model)[:-1] == children[:-1]
    assert isinstance(block, BasicBlock)
    assert (type(block).__name__, block.note) == ("BasicBlock", "mine")
    assert not any(module.training for module in model.modules())
    assert fused_calls(build(mixed), images(4)) == 0  # other instances are untouched


def test_fusing_twice_changes_nothing_more():
    stock, fused = stock_and_fused(mixed)
    classes = [type(module) for module in fused.modules()]
    assert [type(module) for module in fuse(fused).modules()] == classes
    assert_same_results(fused, stock, images(4))


def test_copies_stay_fused_and_use_their_own_weights(tmp_path):
    stock, fused = stock_and_fused(mixed)
    x = images(4)
    assert_same([output_in_new_process(fused.eval(), x, tmp_path)], [stock.eval()(x)])
    copies = [copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))]
    for parameter in fused.parameters():
        nn.init.zeros_(parameter)
    for model in copies:
        assert fused_calls(model, x) == 4
        assert_same_results(model, copy.deepcopy(stock), x)


def test_data_parallel_replica_calls_its_own_children():
    stock, fused = stock_and_fused(lambda: YoloConv(3, 4))
    replica = fused._replicate_for_data_parallel()
    replica.bn = stock.bn = nn.BatchNorm2d(4, eps=0.5).double()
    x = images(4)
    assert_same([replica(x)], [stock(x)])


def test_fully_shard_afterwards(monkeypatch):
    stock, fused = stock_and_fused(mixed)
    x = images(4)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = dist.init_device_mesh("cpu", (1,))
        for module in (fused[3], fused[4], fused[5], fused):
            fully_shard(module, mesh=mesh)
        assert_same([fused(x)], [stock(x)])
    finally:
        dist.destroy_process_group()


TRACERS = {
    "compile": lambda model, x: torch.compile(model, fullgraph=True, backend="aot_eager"),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "export": lambda model, x: torch.export.export(model, (x,), strict=False).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "jit.trace": lambda model, x: torch.jit.trace(model, x),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_tracing(tracer):
    stock, fused = stock_and_fused(mixed)
    traced, x = TRACERS[tracer](fused.eval(), images(4)), images(4)
    assert_same([traced(x)], [stock.eval()(x)])


def test_script_is_refused_clearly():
    with pytest.raises(RuntimeError, match=r"use torch\.jit\.trace"):
        torch.jit.script(fuse(YoloBlock()))


def test_conv_batchnorm_folding_afterwards():
    stock, fused = stock_and_fused(mixed)
    fused.eval()
    fused[0], fused[1] = fuse_conv_bn_eval(fused[0], fused[1]), nn.Identity()
    block, yolo = fused[3], fused[4]
    block.conv1, block.bn1 = fuse_conv_bn_eval(block.conv1, block.bn1), nn.Identity()
    yolo.conv, yolo.forward = fuse_conv_bn_eval(yolo.conv, yolo.bn), yolo.forward_fuse
    del yolo.bn
    x = images(4)
    assert fused_calls(fused, x) == 1
    assert_same([fused(x)], [stock.eval()(x)])


@pytest.mark.parametrize(
    "convert", [nn.SyncBatchNorm.convert_sync_batchnorm, convert_sync_batchnorm]
)
def test_sync_batchnorm_afterwards(convert):
    stock, fused = map(convert, stock_and_fused(mixed))
    assert fused_calls(fused, images(4)) == 3
    assert_same_results(fused, stock, images(4))


def test_sequential_can_be_sliced_and_edited():
    stock, fused = stock_and_fused(mixed)
    for model in (stock, fused):
        model.insert(2, nn.Dropout())
    assert fused_calls(fused[:6], images(4)) == 2
    assert_same_results(fused[:6], stock[:6], images(4))


@pytest.mark.parametrize("hook_first", [True, False])
@pytest.mark.parametrize("name", ["1", "2", "3.bn1", "4.bn", "5.drop", "5.act"])
def test_hooks_see_what_they_saw(name, hook_first):
    stock, fused = build(mixed), build(mixed)
    if not hook_first:
        fuse(fused)
    for model in (stock, fused):
        model.get_submodule(name).register_forward_hook(lambda module, inputs, y: y + 1)
    if hook_first:
        fuse(fused)
    assert fused_calls(fused, images(4)) == 3
    assert_same_results(fused, stock, images(4))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 1)
        self.bn = nn.BatchNorm2d(3)
        self.act = nn.SiLU(inplace=True)

    def forward(self, x):
        x = self.bn(self.conv(x))
        return self.act(x)


class ReadsNormOutputAgain(Block):
    def forward(self, x):
        x = self.bn(self.conv(x))
        y = self.act(x)
        return x + y


class DiscardsResult(Block):
    def forward(self, x):
        x = self.bn(self.conv(x))
        self.act(x)
        return x


class AliasesNormOutput(Block):
    def forward(self, x):
        x = kept = self.bn(self.conv(x))
        x = self.act(x)
        return x + kept


class ReadsAfterReturn(Block):
    def forward(self, x):
        return self.inner(x) + self.seen

    def inner(self, x):
        try:
            x = self.bn(self.conv(x))
            return self.act(x)
        finally:
            self.seen = x


class BranchesOnMode(Block):
    def forward(self, x, scale=2.0, *, shift=1.0):
        with torch.no_grad():
            mean = x.mean()
        if self.training:
            x = self.bn(self.conv(x))
            x = self.act(x)
        else:
            x = self.act(self.bn(self.conv(x) - mean))
        return x * scale + shift


class UsesSuperAndPrivateNames(Block):
    __scale = 3.0

    def forward(self, x):
        return self.act(self.bn(super().forward(x))) * self.__scale


class Checkpoints(Block):
    def forward(self, x):
        def inner(x):
            x = self.bn(self.conv(x))
            x = self.act(x)
            return x.exp()

        return checkpoint(inner, x, use_reentrant=False)


class RebindsSelf(Block):
    def forward(self, x):
        def inner(self):
            return self.act(self.bn(x))

        return self.conv(inner(nn.ModuleDict({"bn": self.bn, "act": nn.Tanh()})))


class Decorated(Block):
    @torch.enable_grad()
    def forward(self, x):
        return self.act(self.bn(self.conv(x)))


class OwnNorm(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) + 1


class OwnSequential(nn.Sequential):
    def forward(self, x):
        return self[1](x.clone()) + self[0](x)


def with_closure():
    scale = 0.5

    class Local(Block):
        def forward(self, x):
            return self.act(self.bn(self.conv(x))) * scale

    return Local()


def patched_instance():
    block = Block()
    block.forward = DiscardsResult.forward.__get__(block)
    return block


def parametrized():
    block = Block()
    block.gain = nn.Buffer(torch.ones(1))
    return parametrize.register_parametrization(block, "gain", nn.Identity())


def after_norm(act):
    return lambda: nn.Sequential(OrderedDict(bn=nn.BatchNorm2d(3), act=act()))


AWKWARD = {
    "return": (Block, 1),
    "norm output read again": (ReadsNormOutputAgain, 0),
    "result discarded": (DiscardsResult, 0),
    "norm output aliased": (AliasesNormOutput, 0),
    "finally": (ReadsAfterReturn, 0),
    "branches, with, defaults": (BranchesOnMode, 1),
    "super, private names": (UsesSuperAndPrivateNames, 1),
    "nested function": (Checkpoints, 1),
    "self rebound": (RebindsSelf, 0),
    "decorated": (Decorated, 0),
    "closure": (with_closure, 1),
    "patched instance": (patched_instance, 0),
    "parametrized": (parametrized, 0),
    "norm subclass": (lambda: nn.Sequential(OwnNorm(3), nn.ReLU()), 0),
    "two norms": (lambda: nn.Sequential(nn.BatchNorm2d(3), nn.BatchNorm2d(3), nn.ReLU()), 1),
    "Sequential subclass": (lambda: OwnSequential(nn.BatchNorm2d(3), nn.SiLU(inplace=True)), 0),
    "timm with drop": (lambda: BatchNormAct2d(3, drop_layer=nn.Dropout), 0),
    "timm as the model": (lambda: BatchNormAct2d(3), 1),
    "BatchNormAct": (lambda: BatchNormAct(nn.BatchNorm2d(3), nn.SiLU()), 1),
    "DyReLUB": (after_norm(lambda: DyReLUB(3)), 1),
    "DyReLUC": (after_norm(lambda: DyReLUC(3)), 1),
    "GELU": (after_norm(nn.GELU), 0),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_model(name):
    make, pairs = AWKWARD[name]
    stock, fused = stock_and_fused(make)
    assert fused_calls(fused, images(4)) == pairs
    assert_same_results(fused, stock, images(4))


def test_graph_and_script_modules_are_left_working():
    stock = build(lambda: nn.Sequential(Block(), Block())).eval()
    parts = torch.fx.symbolic_trace(stock[0]), torch.jit.script(stock[1])
    x = images(4)
    assert_same([copy.deepcopy(fuse(nn.Sequential(*parts)))(x)], [stock(x)])


class Residual(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.body = nn.Sequential(*layers)

    def forward(self, x):
        return self.body(x) + x


@pytest.mark.parametrize(
    ("theirs", "ours"), [(nn.SiLU, Swish), (nn.Hardswish, HardSwish), (nn.Mish, Mish)]
)
@pytest.mark.parametrize(
    ("before", "inplace", "swapped"),
    [(nn.Identity, False, True), (nn.Identity, True, False), (nn.Conv2d, True, True)],
)
def test_lone_activation_is_swapped_unless_its_overwriting_may_matter(
    theirs, ours, before, inplace, swapped
):
    stock, fused = stock_and_fused(
        lambda: nn.Sequential(nn.Conv2d(3, 3, 1), Residual(before(3, 3, 1), theirs(inplace)))
    )
    assert type(fused[1].body[1]) is (ours if swapped else theirs)
    assert_same_results(fused, stock, images(4))


def test_lone_activation_with_a_hook_stays():
    model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.SiLU())
    model[1].register_forward_hook(lambda *arguments: None)
    assert type(fuse(model)[1]) is nn.SiLU


@pytest.mark.parametrize("text", ["", "(", TWO_PAIRS.replace("self.bn2(x)", "self.bn2(-x)")])
def test_source_that_is_not_the_running_code_is_not_used(text, tmp_path, monkeypatch):
    make = import_two_pairs(tmp_path / "model.py", monkeypatch)
    (tmp_path / "model.py").write_text(text)
    stock, fused = stock_and_fused(make)
    assert fused_calls(fused, images(4)) == 0
    assert_same_results(fused, stock, images(4))


def test_class_from_a_notebook_cell(monkeypatch):
    cell = TWO_PAIRS.replace("return self", "return nn.Identity()(x) + self")
    monkeypatch.setitem(linecache.cache, "<cell>", (0, None, cell.splitlines(True), "<cell>"))
    namespace = {"__name__": "notebook", "nn": nn}
    exec(compile(cell.replace("from torch import nn", ""), "<cell>", "exec"), namespace)
    assert fused_calls(fuse(build(namespace["TwoPairs"])), images(4)) == 2


def test_saved_model_runs_unfused_where_the_source_is_missing(tmp_path, monkeypatch):
    stock, fused = stock_and_fused(import_two_pairs(tmp_path / "a.py", monkeypatch))
    assert fused_calls(fused, images(4)) == 2
    saved = pickle.dumps(fused)
    import_two_pairs(tmp_path / "b.py", monkeypatch, keep_source=False)
    loaded = pickle.loads(saved)
    assert fused_calls(loaded, images(4)) == 0
    assert_same_results(loaded, stock, images(4))


def test_log_says_what_changed_and_why_not(caplog):
    model = mixed()
    model[4].bn.register_forward_hook(lambda *arguments: None)
    with caplog.at_level(logging.INFO, logger="dyrelu_cuda"):
        fuse(model)
    assert {
        "fused 1 and 2",
        "fused 3.bn1 and relu",
        "fused 5",
        "left 4.bn and act: the norm has hooks",
        "replaced 7 with Mish",
    } <= set(caplog.messages)


def test_not_a_module():
    with pytest.raises(TypeError, match=r"nn\.Module, got dict"):
        fuse({})
