"""fuse(recompute=True) keeps less, frees all of it, and changes no bit of any result."""

import contextlib
import copy
import gc
import pickle
import weakref
from functools import partial

import cases
import pytest
import torch
from cases import DTYPES, LAYOUTS, OPS, SKELETONS, random_input, randomised
from models import MODELS, build, images
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from torchvision.models import get_model
from torchvision.models.resnet import BasicBlock

import dyrelu_cuda as dy
from dyrelu_cuda import fuse, make_dynamic, summary, unfuse

SHAPE = (3, 4, 5, 5)


class Chain(nn.Module):
    """A convolution and a chain, whose output goes to `use(self, y)`."""

    def __init__(self, use=None):
        super().__init__()
        self.conv1, self.conv2, self.conv3 = (nn.Conv2d(4, 4, 1) for _ in range(3))
        self.bn, self.act, self.use = nn.BatchNorm2d(4), randomised(dy.DyReLUB(4)), use
        self.block = make_dynamic(BasicBlock(4, 4), torch.randn(SHAPE))

    def forward(self, x):
        x = self.conv1(x)
        y = self.act(self.bn(x))
        self.memory = [weakref.ref(tensor.untyped_storage()) for tensor in (x, y)]
        return self.use(self, y) if self.use else self.conv2(y)

    def alive(self):
        """Whether the chain's input and its output still take memory."""
        return [storage() is not None for storage in self.memory]


def both(model):
    return fuse(copy.deepcopy(model)), fuse(model, recompute=True)


def gradients(y, model, **options):
    leaves = list(model.parameters())
    return torch.autograd.grad(y.sin().sum(), leaves, materialize_grads=True, **options)


def plain_step(model, x):
    y = model(x)
    return y, *gradients(y, model)


def assert_same_bits(model, step=plain_step, x=None):
    x = torch.randn(SHAPE) if x is None else x
    results = []
    for twin in both(model):
        torch.manual_seed(1)
        results.append([*step(twin, x), *twin.buffers()])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert any(value.any() for value in results[0])


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def two_threads():
    """On one, torch's convolution asks for write access, so a second consumer keeps its input."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


class Squared(nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op, self.unused = op, nn.BatchNorm2d(1)  # `fuse` converts what holds a norm

    def forward(self, x):
        y = self.op(x)
        return y * y


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, DTYPES[0]) for name in OPS] + [(n, d) for n in SKELETONS for d in DTYPES[1:]],
    ids=str,
)
def test_every_op_replays_its_output(backend, name, dtype, layout):
    shape = (3, 24, 7, 7)
    model = Squared(cases.make(name, shape, backend.device, dtype))
    x = random_input(shape, layout, backend.device, dtype).requires_grad_()
    assert_same_bits(model, lambda m, x: torch.autograd.grad(m(x), x, x), x)
    keeps_output = name.startswith("residual") and name.endswith("_ReLU")
    assert backend.calls["replay"] == (not keeps_output)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_models_have_the_same_bits(name, dynamic):
    model = build(MODELS[name])
    assert_same_bits(make_dynamic(model, images()) if dynamic else model, x=images())


@pytest.mark.parametrize(
    ("name", "dynamic", "share"),
    [
        ("mobilenet_v2", False, 0.40),
        ("mobilenet_v2", True, 0.40),
        ("efficientnet_b0", False, 0.40),
        ("densenet121", False, 0.55),
        ("resnet50", True, 0.85),
    ],
)
@pytest.mark.usefixtures("two_threads")
def test_memory_over_the_stock_models(name, dynamic, share):
    model, x = get_model(name), torch.randn(2, 3, 224, 224)
    stock = summary(model, x).saved_bytes
    fuse(make_dynamic(model, x[:, :, :32, :32]) if dynamic else model, recompute=True)
    assert summary(model, x).saved_bytes <= share * stock


def edit_through_numpy(y):
    y.detach().numpy()[0] = 1


def replace_data(y):
    y.data = y.data.sign()


EDITS = {
    "in place": lambda y: y.mul_(2),
    "of a view": lambda y: y[:, :1].zero_(),
    "without gradients": lambda y: y.detach().add_(1),
    "through data": lambda y: y.data.clamp_(max=0.5),
    "through numpy": edit_through_numpy,
    "of data": replace_data,
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_edited_output_is_kept(edit):
    assert_same_bits(Chain(lambda self, y: (edit(y), self.conv2(y))[1]))


def in_checkpoint(self, y, reentrant):
    return self.conv2(y) + checkpoint(self.block, y, use_reentrant=reentrant)


def in_hooks(self, y):
    with torch.autograd.graph.save_on_cpu():
        return self.block(y) * self.conv2(y)


USES = {
    "several consumers": lambda self, y: self.conv2(y) + self.conv3(y) * y,
    "views": lambda self, y: y[1:, 2:].transpose(2, 3) * y.flatten(2)[:2, :2, :25].view(2, 2, 5, 5),
    "a consumer that is dropped": lambda self, y: (self.conv3(y), self.conv2(y))[1],
    "a residual block": lambda self, y: self.conv2(self.block(self.block(self.block(y)))),
    "a checkpoint": partial(in_checkpoint, reentrant=False),
    "hooks inside": in_hooks,
    "its bits": lambda self, y: self.conv2(y).gather(1, (y.view(torch.int64) % 4)),
    "a sparse tensor": lambda self, y: torch.sparse.mm(y[0, 0].to_sparse(), y[0, 1]),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_uses_of_the_output(use):
    assert_same_bits(Chain(use).double(), x=torch.randn(SHAPE).double())


def twice(model, x):
    y = model(x)
    return *gradients(y, model, retain_graph=True), *gradients(y.square(), model)


def part_then_whole(model, x):
    y = model(x)
    part = torch.autograd.grad(y.sum(), model.conv2.weight, retain_graph=True)
    return *part, *gradients(y, model)


def penalty(model, x):
    first = gradients(model(x), model, create_graph=True)
    return gradients(torch.cat([grad.flatten() for grad in first]), model)


def under_autocast(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        y = model(x)
    return gradients(y, model)


def checkpointed(model, x, reentrant):
    checkpoint(model, x.requires_grad_(), use_reentrant=reentrant).sin().sum().backward()
    return [p.grad for p in model.parameters() if p.grad is not None]


def two_forwards(model, x):
    return gradients(model(x) * model(2 * x), model)


STEPS = {
    "retain_graph": twice,
    "part of the graph first": part_then_whole,
    "double backward": penalty,
    "autocast": under_autocast,
    "checkpoint": partial(checkpointed, reentrant=False),
    "reentrant checkpoint": partial(checkpointed, reentrant=True),
    "two forwards": two_forwards,
}


@pytest.mark.parametrize("use", ["several consumers", "a residual block", "a checkpoint"])
@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_ways_of_calling_backward(step, use):
    assert_same_bits(Chain(USES[use]), step)


def test_reentrant_checkpoint_inside():
    def step(model, x):
        model(x).sin().sum().backward()
        return model.conv1.weight.grad, model.block.conv2.weight.grad

    assert_same_bits(Chain(partial(in_checkpoint, reentrant=True)), step)


def test_consumer_outlives_the_producers_backward():
    def step(model, x):
        first, second = model(x)
        first.sum().backward()
        return torch.autograd.grad(second.sum(), model.conv3.weight)

    assert_same_bits(Chain(lambda self, y: (self.conv2(y), self.conv3(y))), step)


def test_users_hooks_see_each_kept_tensor_once_each_way():
    model, stored = fuse(Chain(lambda self, y: y.sin() * y), recompute=True), {}

    def pack(tensor):
        stored[key := object()] = tensor.detach().clone()
        return key

    x = torch.randn(SHAPE)
    with saved_tensors_hooks(pack, stored.pop):
        y = model(x)
    assert model.alive() == [False, False]
    # The inputs of conv1 and of the chain, and the other factor of the product.
    assert sum(tensor.shape == SHAPE for tensor in stored.values()) == 3
    actual = gradients(y, model)
    assert not stored
    torch.testing.assert_close(actual, gradients(fuse(model)(x), model), rtol=0, atol=0)


@pytest.mark.parametrize("edited", ["the input", "a weight", "the chain's input"])
def test_editing_what_backward_needs_still_raises(edited):
    model, x, taps = fuse(Chain(), recompute=True), torch.randn(SHAPE), []
    model.conv1.register_forward_hook(lambda module, inputs, y: taps.append(y))
    y = model(x)
    with torch.no_grad():
        {"the input": x, "a weight": model.conv2.weight}.get(edited, taps[0]).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_replay_reads_no_parameter():
    """FSDP frees a layer's parameters until that layer's own backward."""
    for act in (dy.Swish(learnable=True, channels=4), randomised(dy.DyReLUC(4))):
        layers = nn.BatchNorm2d(4), act, nn.Conv2d(4, 4, 1)
        model = fuse(nn.Sequential(*layers).bfloat16(), recompute=True)
        x = torch.randn(SHAPE).bfloat16()
        expected = torch.autograd.grad(model(x).sum(), model[2].weight)
        y = model(x)
        for parameter in model[:2].parameters():
            parameter.untyped_storage().resize_(0)
        assert torch.equal(torch.autograd.grad(y.sum(), model[2].weight)[0], expected[0])


def test_long_row_of_chains_is_replayed_in_short_runs():
    layers = [layer for _ in range(400) for layer in (nn.BatchNorm2d(4), nn.SiLU())]
    assert_same_bits(nn.Sequential(*layers))  # One run would pass the recursion limit.


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("use", [None, *USES.values()], ids=["one consumer", *USES])
@pytest.mark.parametrize("ending", ["backward", "retained backward", "none", "exception"])
def test_nothing_stays_alive(ending, use):
    def then_fail(self, y):
        y = use(self, y) if use else self.conv2(y)
        raise KeyError

    model = fuse(Chain(then_fail if ending == "exception" else use).double(), recompute=True)
    x = torch.randn(SHAPE).double()
    before = {id(value) for value in gc.get_objects() if type(value) is torch.Tensor}
    with contextlib.suppress(KeyError):
        y = model(x)
        if "backward" in ending:
            gradients(y, model, retain_graph=ending != "backward")
        if ending == "backward":
            assert model.alive() == [False, False]  # though the graph is still there
        del y
    assert model.alive() == [False, False]
    assert {id(value) for value in gc.get_objects() if type(value) is torch.Tensor} <= before
    # The hooks are gone, or this would refuse to run.
    assert torch.func.grad(torch.sin)(torch.zeros(())) == 1


@pytest.mark.parametrize(
    ("convert", "drops"),
    [
        (lambda model: model, True),
        (copy.deepcopy, True),
        (lambda model: pickle.loads(pickle.dumps(model)), True),
        (lambda model: make_dynamic(model, torch.randn(SHAPE)), True),
        (fuse, False),
        (unfuse, False),
    ],
)
def test_setting_goes_with_the_model(convert, drops):
    model = convert(fuse(nn.Sequential(Chain(), nn.ReLU()), recompute=True))
    y = model(torch.randn(SHAPE))
    assert y.requires_grad
    assert model[0].alive() == [True, not drops]


def test_one_part_of_a_fused_model():
    model = fuse(nn.Sequential(Chain(), Chain()))
    fuse(model[1], recompute=True)
    y = model(torch.randn(SHAPE))
    assert y.requires_grad
    assert [part.alive() for part in model] == [[True, True], [True, False]]


def test_root_whose_forward_cannot_be_rewritten():
    class Decorated(Chain):
        @torch.enable_grad()
        def forward(self, x):
            return super().forward(x)

    model = fuse(Decorated(), recompute=True)
    y = model(torch.randn(SHAPE))
    assert y.requires_grad
    assert model.alive() == [True, False]


@pytest.mark.parametrize("breaks", [False, True])
def test_under_compile(breaks):
    def use(self, y):
        if breaks:
            torch._dynamo.graph_break()
        return self.block(y)

    class Compilable(Chain):
        def forward(self, x):
            return use(self, self.act(self.bn(self.conv1(x))))

    torch.compiler.reset()
    plain, model = both(Compilable().double())
    compiled = torch.compile(model, backend="aot_eager", fullgraph=not breaks)
    x = torch.randn(SHAPE).double()
    torch.testing.assert_close(gradients(compiled(x), model), gradients(plain(x), plain))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.cuda
def test_consumer_on_another_stream_keeps_the_output():
    def use(self, y):
        side, main = torch.cuda.Stream(), torch.cuda.current_stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            z = y * y
        main.wait_stream(side)
        return z

    for each, kept in ((use, True), (None, False)):
        model = fuse(Chain(each).cuda(), recompute=True)
        y = model(torch.randn(SHAPE, device="cuda"))
        assert model.alive() == [True, kept]
        y.sum().backward()


def test_option_must_be_a_flag():
    with pytest.raises(TypeError, match="recompute must be True or False, got 'no'"):
        fuse(Chain(), recompute="no")
