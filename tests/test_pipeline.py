"""Each module, and a converted model, in the places where any PyTorch layer works."""

import copy
import io
import pickle
from functools import partial

import cases
import pytest
import torch
from backends import reference_only, using
from cases import OPS, random_input, randomised
from compare import assert_close_results, reference_results, results
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint
from torchvision.models.resnet import BasicBlock

import dyrelu_cuda as dy

SHAPE = (3, 8, 5, 4)
NAMES = [
    *(name for name in OPS if name not in cases.CHAINS),
    "bn_swish",
    "bn_ReLU6",
    "bn_dyrelu_b",
    "bn_max_affine",
    "gn_swish",
    "residual_bn_ReLU",
    "residual_gn_dyrelu_b",
    "converted",
]
every_module = pytest.mark.parametrize("name", NAMES)


def make(name, device="cpu", dtype=torch.float32):
    if name != "converted":
        return cases.make(name, SHAPE, device, dtype)
    stem = [nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8), nn.SiLU()]
    model = nn.Sequential(*stem, BasicBlock(8, 8))
    model = dy.fuse(dy.replace_activations(model, torch.randn(SHAPE), dy.DyReLUB))
    return randomised(model).to(device, dtype)


def assert_step_matches(module, forward, device="cpu", shape=SHAPE):
    """`forward` shares the parameters of `module`."""
    x, grad = (random_input(shape, device=device) for _ in range(2))
    exact = reference_results(module, x, grad)
    assert_close_results(results(module, x, grad, forward=forward), exact)


def other_batch(name):
    """`max_affine`'s coefficients in these tests are tied to one batch size."""
    return SHAPE if "max_affine" in name else (5, *SHAPE[1:])


def export(name, module, device, **options):
    dynamic = None if other_batch(name) == SHAPE else ({0: torch.export.Dim("batch")},)
    x = random_input(SHAPE, device=device)
    return torch.export.export(module, (x,), dynamic_shapes=dynamic, **options)


@pytest.mark.parametrize("strict", [False, True])
@every_module
def test_export_holds_standard_operators(device, name, strict):
    module = make(name, device)
    program = export(name, module, device, strict=strict)
    assert "dyrelu_cuda" not in " ".join(str(node.target) for node in program.graph.nodes)
    x, grad = (random_input(other_batch(name), device=device) for _ in range(2))
    exact = reference_results(module, x, grad)
    actual = results(program.module(), x, grad)
    assert_close_results(actual, exact)


@pytest.mark.parametrize("strict", [False, True])
def test_export_of_a_size_at_which_compile_would_call_a_kernel(strict):
    program = torch.export.export(dy.DyReLUB(32), (torch.randn(8, 32, 32, 32),), strict=strict)
    assert "dyrelu_cuda" not in " ".join(str(node.target) for node in program.graph.nodes)


@every_module
def test_onnxruntime_reproduces_the_output(name):
    onnxruntime = pytest.importorskip("onnxruntime")
    module = make(name).eval()
    model = torch.onnx.export(export(name, module, "cpu"), verbose=False).model_proto
    assert {node.domain for node in model.graph.node} == {""}
    session = onnxruntime.InferenceSession(model.SerializeToString())
    x = random_input(other_batch(name))
    (y,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    exact = reference_results(module, x, x)
    assert_close_results({"y": torch.from_numpy(y)}, {"y": exact["y"]})


@pytest.mark.filterwarnings(
    "error::torch.jit.TracerWarning",
    "ignore::torch.jit.TracerWarning:torch.nn.functional",  # from torch's own group_norm
    "ignore:.*torch.jit.*",
)
@every_module
def test_jit_trace_saves_and_takes_other_sizes(device, name):
    module = make(name, device).eval()
    traced = torch.jit.trace(module, random_input(SHAPE, device=device))
    torch.jit.save(traced, io.BytesIO())  # refuses a graph that calls Python
    shape = SHAPE if other_batch(name) == SHAPE else (5, 8, 3, 7)
    assert_step_matches(module, traced, device, shape)


@every_module
def test_fx_trace_keeps_the_kernels(device, name):
    module = make(name, device)
    traced = torch.fx.symbolic_trace(module)
    with using(device) as backend:
        assert_step_matches(module, traced, device)
    assert backend.calls["backward"] or "ReLU" in name  # torch's own modules


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", NAMES[:-1])
def test_autocast_changes_nothing_inside_a_layer(device, name, dtype):
    for x_dtype in (dtype, torch.float32):
        x, grad = (random_input(SHAPE, device=device, dtype=x_dtype) for _ in range(2))
        module = make(name, device)
        for path in (using(device), reference_only()):
            with path:
                plain = results(copy.deepcopy(module), x, grad)
                forward = torch.autocast(device, dtype)(twin := copy.deepcopy(module))
                cast = results(twin, x, grad, forward=forward)
            assert cast["y"].dtype == x_dtype
            torch.testing.assert_close(cast, plain, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_converted_model_under_autocast(device, dtype):
    model, x = make("converted", device), random_input(SHAPE, device=device)
    exact = reference_results(model, x, x)["y"]
    with torch.autocast(device, dtype):
        y = model(x)
    assert y.dtype == dtype
    assert (y - exact).norm() <= 4 * torch.finfo(dtype).eps * exact.norm()


@every_module
def test_grad_scaler_notices_an_overflow(device, name):
    model = nn.Sequential(nn.Conv2d(8, 8, 1), make(name)).to(device)
    before = [parameter.clone() for parameter in model.parameters()]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**20)  # more than float16 holds
    with torch.autocast(device, torch.float16):
        loss = model(random_input(SHAPE, device=device)).float().sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**19
    assert all(map(torch.equal, before, model.parameters()))


@every_module
def test_gradient_penalty(device, name):
    def penalty_gradients(module, x):
        (dx,) = torch.autograd.grad(module(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), [x, *module.parameters()])

    module = make(name, device, torch.float64)
    x = random_input(SHAPE, device=device, dtype=torch.float64).requires_grad_()
    with reference_only():
        exact = penalty_gradients(module, x)
    torch.testing.assert_close(penalty_gradients(module, x), exact)


def test_double_backward_when_coefficients_come_from_x(device):
    def function(x):
        lines = x.mean(2, keepdim=True) * torch.tensor([1.0, -0.5], device=device)
        return dy.functional.max_affine(x, lines, lines)

    x = torch.randn(2, 3, 4, dtype=torch.float64, device=device, requires_grad=True)
    (plain,) = torch.autograd.grad(function(x).sum(), x)
    (recorded,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
    torch.testing.assert_close(recorded, plain)


@every_module
def test_torch_func_and_forward_mode(device, name):
    module = make(name, device, torch.float64).eval()  # they refuse a BatchNorm that updates
    x, grad, tangent = (random_input(SHAPE, device=device, dtype=torch.float64) for _ in range(3))
    kernel = results(module, x, grad)
    torch.testing.assert_close(torch.func.grad(lambda x: (module(x) * grad).sum())(x), kernel["dx"])
    torch.testing.assert_close(torch.func.vmap(module)(torch.stack([tangent, x]))[1], kernel["y"])
    _, pushed = torch.func.jvp(module, (x,), (tangent,))
    torch.testing.assert_close((pushed * grad).sum(), (kernel["dx"] * tangent).sum())
    with forward_ad.dual_level():
        dual = forward_ad.unpack_dual(module(forward_ad.make_dual(x, tangent)))
    torch.testing.assert_close(dual.tangent, pushed)


@pytest.mark.parametrize("reentrant", [False, True])
@every_module
def test_activation_checkpointing(device, name, reentrant):
    module = make(name, device)
    x, grad = (random_input(SHAPE, device=device) for _ in range(2))
    exact = reference_results(module, x, grad)
    checkpoint(module, x.requires_grad_(), use_reentrant=reentrant).backward(grad)
    actual = {f"d{key}": value.grad for key, value in [("x", x), *module.named_parameters()]}
    assert_close_results(actual, {key: exact[key] for key in actual})


@every_module
def test_inference_mode(device, name):
    module, x = make(name, device).eval(), random_input(SHAPE, device=device)
    exact = reference_results(module, x, x)
    with using(device) as backend, torch.inference_mode():
        assert_close_results({"y": module(x.clone())}, {"y": exact["y"]})
    assert backend.calls["forward"]


@every_module
def test_meta_device(name):
    x = torch.empty(SHAPE, device="meta", dtype=torch.float32, requires_grad=True)
    y = make(name, "meta")(x)
    y.sum().backward()
    assert (y.shape, y.device, x.grad.shape) == (x.shape, x.device, x.shape)


@pytest.mark.parametrize(
    "build",
    [partial(dy.DyReLUC, 8), partial(dy.Swish, beta=2.0, learnable=True), dy.LossDynamicReLU],
)
def test_built_on_meta_then_initialised(build):
    with torch.device("meta"):
        module = build()
    for part in module.to_empty(device="cpu").modules():
        part.reset_parameters()
    x = torch.randn(SHAPE)
    assert torch.equal(module(x), build()(x))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@every_module
def test_copies_after_use(name, duplicate):
    module, x = make(name), random_input(SHAPE)
    module(x.requires_grad_()).sum().backward()
    twin = duplicate(module)
    torch.testing.assert_close(results(twin, x, x), results(module, x, x), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["dyrelu_b", "dyrelu_c", "bn_dyrelu_b"])
def test_pruned_and_wrapped_linear_layers_take_effect(name):
    module, x = make(name), random_input(SHAPE)
    expected = copy.deepcopy(module)
    layer, twin = (getattr(m, "act", m) for m in (module, expected))
    prune.l1_unstructured(layer.fc2, "weight", 0.5)
    layer.fc1 = nn.Sequential(layer.fc1, nn.Identity())
    with torch.no_grad():
        layer.fc2.weight_orig.mul_(2)  # as an optimiser would; only the hook sees it
        twin.fc2.weight.mul_(2 * layer.fc2.weight_mask)
    torch.testing.assert_close(module(x), expected(x))
