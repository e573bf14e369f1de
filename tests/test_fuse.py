"""`fuse` changes no result, key or type, on real models and on awkward ones."""

import copy
import functools
import gc
import inspect
import io
import linecache
import pickle
import pkgutil
import sys
import traceback
import weakref
from types import MethodType
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from backends import using
from models import (
    MODELS,
    TWO_PAIRS,
    YoloBlock,
    YoloConv,
    assert_same,
    assert_same_results,
    build,
    counting_fused_calls,
    fused_calls,
    images,
    import_two_pairs,
    output_in_new_process,
    with_exact_hardsigmoid,
)
from timm.layers import BatchNormAct2d, DropPath, GroupNormAct, SEModule, convert_sync_batchnorm
from timm.layers.norm_act import FrozenBatchNormAct2d
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import fuse_conv_bn_eval, parametrize, prune
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models import quantization
from torchvision.models.resnet import BasicBlock
from torchvision.ops import FrozenBatchNorm2d, SqueezeExcitation, StochasticDepth

from dyrelu_cuda import BatchNormAct, DyReLUB, DyReLUC, MaxAffine, fuse, summary, unfuse

# Every chain that the model runs, squeeze-and-excitation included.
CHAINS = {
    "mobilenet_v2": 35,
    "mobilenet_v3_large": 39,
    "efficientnet_b0": 49,
    "resnet18": 17,
    "regnet_x_400mf": 67,
    "retinanet_head": 24,
    "timm_efficientnet_b0": 49,
    "timm_mobilevit_xxs": 25,
    "timm_resnet18": 17,
    "yolo_block": 3,
}


def stock_and_fused(make):
    stock = build(make)
    fused = fuse(copy.deepcopy(stock))
    return with_exact_hardsigmoid(stock), fused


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


def chains_fused(model, x):
    return sum(chain.fused for chain in summary(model, x).chains)


def real_models(*quick):
    marked = [
        name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in MODELS
    ]
    return pytest.mark.parametrize("name", marked)


@real_models("mobilenet_v3_large", "retinanet_head", "timm_resnet18", "yolo_block")
def test_real_model_keeps_its_results_and_checkpoints(name):
    stock, fused = stock_and_fused(MODELS[name])
    assert [chain.reason for chain in summary(fused, images(64)).chains] == [None] * CHAINS[name]
    assert_same_results(fused, stock, images(64))
    assert list(fused.state_dict()) == list(stock.state_dict())
    fused.load_state_dict(stock.state_dict(), strict=True)
    stock.load_state_dict(fused.state_dict(), strict=True)


@real_models("yolo_block")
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


def test_model_keeps_its_modules_types_parameters_and_attributes():
    model = build(mixed).eval()
    model[3].note = "mine"

    def snapshot():
        modules = [(module, type(module), module.training) for module in model.modules()]
        return modules, list(map(id, model.parameters())), repr(model), model[3].note

    before = snapshot()
    assert fuse(model) is model
    assert snapshot() == before
    assert fused_calls(build(mixed), images(4)) == 0  # other instances are untouched


def test_fusing_twice_changes_nothing_more():
    stock, fused = stock_and_fused(mixed)
    assert fused_calls(fuse(fused), images(4)) == 5
    assert_same_results(fused, stock, images(4))


def test_unfuse_leaves_a_stock_model():
    stock, fused = stock_and_fused(mixed)
    assert unfuse(fused) is fused
    assert [set(vars(m)) for m in fused.modules()] == [set(vars(m)) for m in stock.modules()]
    assert b"dyrelu_cuda" not in pickle.dumps(fused)
    assert_same_results(fused, stock, images(4))


def test_pickle_loads_with_weights_only():
    stock, fused = stock_and_fused(mixed)
    torch.save(fused, file := io.BytesIO())
    names = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(file.getvalue()))
    with torch.serialization.safe_globals([pkgutil.resolve_name(name) for name in names]):
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert fused_calls(loaded, images(4)) == 5
    assert_same_results(loaded, stock, images(4))


def test_deleted_model_is_freed_without_the_garbage_collector():
    model = fuse(build(mixed))
    model(images(4))
    references, forward = [weakref.ref(module) for module in (model, model[3])], model.forward
    gc.disable()
    try:
        del model
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
    with pytest.raises(ReferenceError, match="keep the module"):
        forward(images(4))


def test_forward_passes_for_a_method():
    stock, fused = stock_and_fused(BranchesOnMode)
    assert inspect.signature(fused.forward) == inspect.signature(stock.forward)
    assert inspect.getsource(fused.forward) == inspect.getsource(stock.forward)
    assert (fused.forward.__self__, fused.forward.__name__) == (fused, "forward")
    x = images(4)
    with counting_fused_calls() as calls:
        # As accelerate wraps a model, and with the input by keyword.
        assert_same([MethodType(fused.forward.__func__, fused)(x=x, shift=3)], [stock(x, shift=3)])
    assert len(calls) == 1


@pytest.mark.parametrize("layer", [SqueezeExcitation(3, 2), StochasticDepth(0, "row"), nn.SiLU()])
def test_layer_called_by_keyword(layer):
    stock, fused = stock_and_fused(after_norm(layer))
    assert_same([fused[1](input=(x := images(4)))], [stock[1](input=x)])


def test_wrapped_forward_follows_a_copy():
    stock, fused = stock_and_fused(Block)
    fused.forward = functools.partial(fused.forward)
    twin = copy.deepcopy(fused)
    nn.init.zeros_(fused.conv.weight)
    assert_same_results(twin, stock, images(4))


def test_traceback_shows_the_models_own_line():
    with pytest.raises(RuntimeError, match="channels") as error:
        fuse(Block())(torch.ones(1, 5, 2, 2))
    assert "x = self.bn(self.conv(x))" in [entry.line for entry in traceback.extract_tb(error.tb)]


def test_copies_stay_fused_and_use_their_own_weights(tmp_path):
    stock, fused = stock_and_fused(mixed)
    x = images(4)
    assert_same([output_in_new_process(fused.eval(), x, tmp_path)], [stock.eval()(x)])
    copies = [copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))]
    for parameter in fused.parameters():
        nn.init.zeros_(parameter)
    for model in copies:
        assert fused_calls(model, x) == 5
        assert_same_results(model, copy.deepcopy(stock), x)


@pytest.mark.parametrize("shallow_copy", [copy.copy, lambda m: m._replicate_for_data_parallel()])
def test_shallow_copy_calls_its_own_children(shallow_copy):
    stock, fused = stock_and_fused(lambda: YoloConv(3, 4))
    replica = shallow_copy(fused)
    replica._modules = dict(replica._modules)
    replica.bn = stock.bn = nn.BatchNorm2d(4, eps=0.5).double()
    x = images(4)
    assert_same([replica(x)], [stock(x)])
    assert fused_calls(replica, x) == 1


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


def test_export_records_the_module_of_each_operator():
    def stacks(model):
        graph = torch.export.export(model.eval(), (images(4),)).graph
        return [list(node.meta.get("nn_module_stack", {}).values()) for node in graph.nodes]

    stock, fused = stock_and_fused(mixed)
    assert stacks(fused) == stacks(stock)


def test_compile_through_every_kind_of_call():
    class Doubles(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, grad: 2 * grad)

    class Calls(Block):
        def forward(self, x, **options):
            parts, function, size = self.parts.items(), Doubles, x.size(-1)
            x = x.reshape(x.shape) * self.conv.weight.mean(size - 4).sum() * options.get(size, 1)
            for _, block in parts:
                x = function.apply(block.act(block.bn(x)))
            taps = [super().forward(x), torch.ops.aten.relu(x)]
            return taps.pop(size - 4) + F.relu(self.parts["block"].bn(x) + taps[0])

    stock = build(Calls)
    stock.parts = nn.ModuleDict({"block": build(Block)})
    fused = fuse(copy.deepcopy(stock))
    assert fused_calls(fused, images(4)) == 2
    fused.compile(fullgraph=True, backend="aot_eager")
    assert_same_results(fused, stock, images(4))


def test_compile_with_a_graph_break_while_a_norm_is_pending():
    class Breaks(Block):
        def forward(self, x):
            y = self.bn(self.conv(x))
            torch._dynamo.graph_break()
            return self.act(y + x)

    stock, fused = stock_and_fused(lambda: nn.Sequential(Block(), Breaks(), Block()))
    compiled = torch.compile(fused, backend="aot_eager")
    assert_same([compiled(x := images(4)), *fused.buffers()], [stock(x), *stock.buffers()])


def test_graph_breaks_deep_in_a_model_reach_no_limit_on_recompilations():
    class Breaks(Block):
        def forward(self, x):
            torch._dynamo.graph_break()
            return self.act(self.bn(x))

    torch._dynamo.reset()
    stock, fused = stock_and_fused(lambda: nn.Sequential(Block(), nn.Sequential(Breaks()), Block()))
    with torch._dynamo.config.patch(recompile_limit=3, fail_on_recompile_limit_hit=True):
        assert_same([torch.compile(fused, backend="eager")(x := images(4))], [stock(x)])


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
    assert fused_calls(fused, x) == 2
    assert_same([fused(x)], [stock.eval()(x)])


def test_torchvisions_folding_afterwards():
    model = fuse(quantization.resnet.QuantizableBasicBlock(3, 3)).eval()
    assert type(model) is quantization.resnet.QuantizableBasicBlock  # what `fuse_model` asks
    model.fuse_model()
    assert not any(isinstance(module, nn.BatchNorm2d) for module in model.modules())


@pytest.mark.parametrize(
    "convert", [nn.SyncBatchNorm.convert_sync_batchnorm, convert_sync_batchnorm]
)
def test_sync_batchnorm_afterwards(convert):
    stock, fused = map(convert, stock_and_fused(mixed))
    assert fused_calls(fused, images(4)) >= 4  # timm's makes a new module of its own norm
    assert_same_results(fused, stock, images(4))


def test_sequential_can_be_sliced_and_edited():
    stock, fused = stock_and_fused(mixed)
    for model in (stock, fused):
        model.insert(2, nn.Dropout())
    assert fused_calls(fused[:6], images(4)) == 3
    assert_same_results(fused[:6], stock[:6], images(4))


@pytest.mark.parametrize("hook_first", [True, False])
@pytest.mark.parametrize("name", ["1", "2", "3.bn1", "3.bn2", "4.bn", "5.drop", "5.act"])
def test_hooks_see_what_they_saw(name, hook_first):
    stock, fused = build(mixed), build(mixed)
    if not hook_first:
        fuse(fused)
    for model in (stock, fused):
        model.get_submodule(name).register_forward_hook(lambda module, inputs, y: y + 1)
    if hook_first:
        fuse(fused)
    assert fused_calls(fused, images(4)) == 4
    assert_same_results(fused, stock, images(4))


def test_global_hook_sees_every_module():
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda m, x, y: seen[-1].append(type(m))):
        for model in stock_and_fused(mixed):
            seen.append([])
            model(images(4))
    assert seen[0] == seen[1]


def test_dispatch_mode_sees_the_stock_operators():
    counts = []
    for model in stock_and_fused(lambda: nn.Sequential(mixed(), SqueezeExcitation(4, 2))):
        with FlopCounterMode(display=False) as counter:
            model(images(4))
        counts.append(counter.get_flop_counts())
    assert counts[0] == counts[1]


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


def everything():
    tail = [
        nn.GroupNorm(4, 4),
        nn.Identity(),
        nn.Dropout(0),
        DropPath(),
        nn.ReLU6(),
    ]
    others = [
        FrozenBatchNorm2d(4),
        nn.SiLU(),
        SqueezeExcitation(4, 2),
        nn.GroupNorm(2, 4),
        DyReLUB(4),
    ]
    model = nn.Sequential(*mixed(), *tail, *others, BatchNormAct(nn.BatchNorm2d(4), nn.ReLU()))
    nn.init.normal_(model[-2].fc2.weight)
    return model


PATCHES = [
    *(
        f"torch.nn.{name}.forward"
        for name in ("BatchNorm2d", "GroupNorm", "ReLU", "ReLU6", "Linear")
    ),
    *(f"torch.nn.{name}.forward" for name in ("Identity", "Dropout", "Sequential", "Sigmoid")),
    *(f"torch.nn.functional.{name}" for name in ("batch_norm", "relu", "hardtanh", "dropout")),
    *("torch.nn.Conv2d.forward", "torch.nn.Conv2d._conv_forward", "torch.nn.ReLU.__call__"),
    *("torch.batch_norm", "torch.group_norm", "torch.relu_", "torch.nn.functional.conv2d"),
    *(
        "timm.layers.BatchNormAct2d.forward",
        "timm.layers.drop.drop_path",
        "models.YoloConv.forward",
    ),
    *("torchvision.ops.FrozenBatchNorm2d.forward", "torchvision.ops.SqueezeExcitation._scale"),
    *("torchvision.models.resnet.BasicBlock.forward", "dyrelu_cuda.DyReLUB.forward"),
]


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("target", PATCHES)
def test_patch_takes_effect(target, patch_first):
    def plain_chain(self, x):
        return self.act(self.bn(x))

    stock, fused, x = build(everything), build(everything), images(4)
    stock[-1].forward = MethodType(plain_chain, stock[-1])
    unpatched = copy.deepcopy(stock)(x)
    if not patch_first:
        fuse(fused)
    with mock.patch(target, doubled(pkgutil.resolve_name(target))):
        if patch_first:
            fuse(fused)
        assert not torch.equal(copy.deepcopy(stock)(x), unpatched)
        assert_same_results(fused, stock, x)


def test_patch_after_compiling_takes_effect():
    stock, fused = stock_and_fused(Block)
    compiled, x = torch.compile(fused.eval(), fullgraph=True, backend="aot_eager"), images(4)
    compiled(x)
    with mock.patch.object(F, "silu", lambda x, inplace: x.tanh()):
        assert_same([compiled(x)], [stock.eval()(x)])


def test_code_swapped_by_a_reloader_takes_effect(monkeypatch):
    stock, fused = stock_and_fused(Block)
    monkeypatch.setattr(Block.forward, "__code__", ReadsNormOutputAgain.forward.__code__)
    assert_same_results(fused, stock, images(4))


def test_edits_after_fusing_take_effect():
    stock, fused = stock_and_fused(everything)
    for model in (stock, fused):
        model[12].max_val = 0.5
        model[10].p = 0.5
        model[3].relu = nn.Tanh()
        model[4].bn.forward = torch.sin
        prune.l1_unstructured(model[1], "weight", 0.5)
    x = images(4)
    results = [(torch.manual_seed(0), model(x))[1] for model in (fused, stock)]
    assert_same(results[:1], results[1:])


BAD_INPUTS = {
    "channels": lambda: torch.randn(2, 5, 2, 2),
    "dimensions": lambda: torch.randn(2, 3, 2),
    "one value a channel": lambda: torch.randn(1, 3, 1, 1),
    "float64": lambda: torch.randn(2, 3, 2, 2).double(),
    "bfloat16": lambda: torch.randn(2, 3, 2, 2).bfloat16(),
    "integers": lambda: torch.ones(2, 3, 2, 2).long(),
    "empty": lambda: torch.randn(0, 3, 2, 2),
    "sparse": lambda: torch.randn(2, 3, 2, 2).to_sparse(),
    "nested": lambda: torch.nested.nested_tensor([torch.randn(3, 2, 2), torch.randn(3, 2, 1)]),
    "quantised": lambda: torch.quantize_per_tensor(torch.randn(2, 3, 2, 2), 0.1, 0, torch.qint8),
    "none": lambda: None,
}
FIRST_LAYERS = {
    "batch": lambda: nn.BatchNorm2d(3),
    "half batch": lambda: nn.BatchNorm2d(3).bfloat16(),
    "group": lambda: nn.GroupNorm(3, 3),
    "frozen": lambda: FrozenBatchNorm2d(3),
    "timm": lambda: BatchNormAct2d(3),
    "excitation": lambda: SqueezeExcitation(3, 2),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("first", FIRST_LAYERS)
@pytest.mark.parametrize("name", BAD_INPUTS)
def test_unusual_input_has_the_stock_outcome(name, first):
    def outcome(model):
        try:
            y = model(x)
        except Exception as error:
            return type(error), str(error), [buffer.tolist() for buffer in model.buffers()]
        return y.shape, y.dtype

    stock, x = nn.Sequential(FIRST_LAYERS[first](), nn.SiLU()), BAD_INPUTS[name]()
    assert outcome(fuse(copy.deepcopy(stock))) == outcome(stock)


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


class Adds(Block):
    def __init__(self, shortcut=None):
        super().__init__()
        self.shortcut = shortcut

    def forward(self, x):
        y = self.bn(self.conv(x))
        if self.shortcut is not None:
            x = self.shortcut(x)
        y += x
        return self.act(y)


class Pads(nn.Module):
    def forward(self, x):
        return F.pad(x[:, 1:], (0, 0, 0, 0, 0, 1))


class AddsThreeTerms(Block):
    def forward(self, x):
        return F.leaky_relu(x + self.bn(self.conv(x)) + self.conv(x), 0.3, inplace=True)


class AddsIntoInput(Block):
    def forward(self, x):
        y = kept = x * 2
        y += self.bn(x)
        return self.act(y) + kept


class EditsResidualLater(Block):
    def forward(self, x):
        residual = alias = self.conv(x)
        y = self.act(self.bn(x) + residual)
        return alias.add_(y)


class EditsNormInput(Block):
    def forward(self, x):
        x = self.conv(x)
        with torch.no_grad():
            y = self.bn(x)
            x.mul_(2)
            y = self.act(y)
        return x + y


class IteratorEditsNormInput(Block):
    def forward(self, x):
        y = x = self.conv(x)
        with torch.no_grad():
            for step in (x.mul_(2) for _ in range(2)):
                y = self.bn(step)
        return self.act(y) + x


class HandlerReadsNormOutput(Block):
    def forward(self, x):
        try:
            y = self.bn(self.conv(x))
            z = F.relu(y)
            return z.view(7)
        except RuntimeError:
            return y


class ReadsStatistics(Block):
    def forward(self, x):
        y = self.bn(self.conv(x))
        if self.bn.num_batches_tracked:
            y = self.act(y)
        return y


class NeverUsesNorm(Block):
    def forward(self, x):
        _unused = self.bn(x)
        return self.conv(x)


class CallsNormTwice(Block):
    def forward(self, x):
        return self.act(self.bn(x) + self.bn(self.conv(x)))


class Matches(Block):
    def forward(self, x):
        x = self.bn(self.conv(x))
        match self.training:
            case True:
                x *= 2
        return self.act(x)


class ReadsLocals(Block):
    def forward(self, x):
        y = self.bn(self.conv(x))
        return self.act(y) + locals()["y"]


class TakesLines(Block):
    def __init__(self):
        super().__init__()
        self.act = MaxAffine()

    def forward(self, x):
        slopes = x.mean((2, 3))[..., None] * x.new_tensor([1, -1])
        return self.act(self.bn(self.conv(x)), slopes)


class WrapsFunction(nn.Module):
    """As transformers' activation classes do."""

    def forward(self, input):
        return nn.functional.silu(input)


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


def after_norm(*layers):
    return lambda: nn.Sequential(nn.BatchNorm2d(3), *copy.deepcopy(layers))


def shortcut(*layers):
    return lambda: Adds(nn.Sequential(*copy.deepcopy(layers)))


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
    "parametrized": (parametrized, 1),
    "norm subclass": (lambda: nn.Sequential(OwnNorm(3), nn.ReLU()), 0),
    "two norms": (lambda: nn.Sequential(nn.BatchNorm2d(3), nn.BatchNorm2d(3), nn.ReLU()), 1),
    "Sequential subclass": (lambda: OwnSequential(nn.BatchNorm2d(3), nn.SiLU(inplace=True)), 0),
    "timm with drop": (lambda: BatchNormAct2d(3, drop_layer=nn.Dropout), 0),
    "timm as the model": (lambda: BatchNormAct2d(3), 1),
    "BatchNormAct": (lambda: BatchNormAct(nn.BatchNorm2d(3), nn.SiLU()), 1),
    "DyReLUB": (after_norm(DyReLUB(3)), 1),
    "DyReLUC": (after_norm(DyReLUC(3)), 1),
    "GELU": (after_norm(nn.GELU()), 0),
    "MaxAffine": (TakesLines, 1),
    "wrapped function": (after_norm(WrapsFunction()), 1),
    "inactive layers": (
        after_norm(nn.Dropout2d(0), DropPath(), StochasticDepth(0, "row"), nn.ReLU()),
        1,
    ),
    "active dropout": (after_norm(nn.Dropout(), nn.ReLU()), 0),
    "active stochastic depth": (after_norm(DropPath(0.5), nn.ReLU()), 0),
    "nested Sequentials": (lambda: nn.Sequential(after_norm()(), nn.Sequential(nn.ReLU())), 1),
    "timm's GroupNormAct": (lambda: GroupNormAct(3, 1), 1),
    "timm's frozen norm": (lambda: FrozenBatchNormAct2d(3), 1),
    "squeeze-and-excitation": (lambda: SEModule(3, rd_channels=2), 1),
    "identity shortcut": (Adds, 1),
    "shortcut with a norm": (shortcut(nn.AvgPool2d(1), nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)), 1),
    "padding shortcut": (shortcut(Pads()), 1),
    "unknown shortcut": (shortcut(nn.Softplus()), 0),
    "broadcast residual": (shortcut(nn.AvgPool2d(4)), 0),
    "three terms": (AddsThreeTerms, 1),
    "sum into a shared tensor": (AddsIntoInput, 0),
    "residual edited later": (EditsResidualLater, 1),
    "norm input edited": (EditsNormInput, 0),
    "norm input edited by an iterator": (IteratorEditsNormInput, 0),
    "norm output read by a handler": (HandlerReadsNormOutput, 0),
    "statistics read": (ReadsStatistics, 0),
    "norm never used": (NeverUsesNorm, 0),
    "norm called twice": (CallsNormTwice, 1),
    "match": (Matches, 0),
    "locals": (ReadsLocals, 0),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_model(name):
    make, chains = AWKWARD[name]
    stock, fused = stock_and_fused(make)
    assert chains_fused(fused, images(4)) == chains
    assert_same_results(fused, stock, images(4))


def test_graph_and_script_modules_are_left_working():
    stock = build(lambda: nn.Sequential(Block(), Block())).eval()
    parts = torch.fx.symbolic_trace(stock[0]), torch.jit.script(stock[1])
    x = images(4)
    assert_same([copy.deepcopy(fuse(nn.Sequential(*parts)))(x)], [stock(x)])


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.BatchNorm1d(3), (2, 5, 3)),
        (FrozenBatchNorm2d(3), (2, 4, 5, 3)),
        (SqueezeExcitation(3, 2), (2, 4, 5, 3)),
    ],
)
def test_transposed_input_gives_the_stock_layout(layer, shape):
    stock, x = nn.Sequential(layer, nn.ReLU()), torch.randn(shape).transpose(1, -1)
    assert fuse(copy.deepcopy(stock))(x).stride() == stock(x).stride()


def test_sum_keeps_the_layout_of_its_first_term():
    stock, fused = stock_and_fused(AddsThreeTerms)
    for model in (stock, fused):
        model.conv.to(memory_format=torch.channels_last)
    x = images(4)
    assert fused(x).stride() == stock(x).stride()


@pytest.mark.parametrize(
    ("act", "size", "on_kernel"),
    [
        (nn.Mish(), 64, True),
        (nn.Mish(), 2, False),
        (nn.Mish(True), 64, False),
        (nn.ReLU(), 64, False),
    ],
)
def test_lone_activation_runs_on_a_kernel_where_that_is_faster(act, size, on_kernel):
    stock, fused = stock_and_fused(lambda: nn.Sequential(nn.Conv2d(3, 3, 1), act))
    x = images(size).float()
    with using("cpu") as backend:
        torch.testing.assert_close(fused.float()(x), stock.float()(x))
    assert bool(backend.calls["forward"]) == on_kernel
    assert type(fused[1]) is type(act)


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


@pytest.mark.parametrize("convert", [fuse, unfuse])
def test_not_a_module(convert):
    with pytest.raises(TypeError, match=r"nn\.Module, got dict"):
        convert({})
