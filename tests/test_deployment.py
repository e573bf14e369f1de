"""Exported graphs hold operators that runtimes are fast at, and quantisers reach every weight."""

import copy
from collections import Counter

import pytest
import torch
from backends import reference_only
from cases import BASES, randomised
from torch import nn

import dyrelu_cuda as dy
from dyrelu_cuda import functional, reference

SIZES = (dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC),)
SHAPE, OTHER_SHAPE = (2, 8, 6, 5), (3, 8, 9, 11)
# What TensorRT, OpenVINO and the mobile runtimes all have.
PORTABLE = {"Conv", "Gemm", "ReduceMean", "Relu", "Sigmoid", "Mul", "Add", "Sub", "Div", "Max"}
PORTABLE |= {"Reshape", "Split", "Clip", "HardSwish", "Softplus", "Tanh", "Mish"}
EXPORTS = {
    "direct": lambda model, x: torch.onnx.export(model, (x,), dynamic_shapes=SIZES, verbose=False),
    "from a program": lambda model, x: torch.onnx.export(
        torch.export.export(model, (x,), dynamic_shapes=SIZES), verbose=False
    ),
}
LAYERS = {
    "A": lambda: dy.DyReLUA(8),
    "B": lambda: dy.DyReLUB(8),
    "hard, 3 pieces": lambda: dy.DyReLUB(8, k=3, gate="hard", init_intercepts=(0.1, 0, -0.2)),
    "options": lambda: dy.DyReLUB(8, init_slopes=(1, 0.2), lambda_a=0.7, lambda_b=1.3),
} | {base: lambda base=base: dy.DyReLUB(8, base=base) for base in BASES}


def block(act):
    layers = nn.Conv2d(8, 8, 3, bias=False), nn.BatchNorm2d(8), act, nn.Conv2d(8, 4, 1)
    return dy.fuse(randomised(nn.Sequential(*layers))).eval()


def operators(exported):
    return Counter(node.op_type for node in exported.model_proto.graph.node)


def assert_runs_like(exported, model):
    x = 3 * torch.randn(OTHER_SHAPE)
    torch.testing.assert_close(exported(x)[0], model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("export", EXPORTS.values(), ids=EXPORTS)
@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_onnx_is_portable_with_the_norm_folded_and_any_size(layer, export):
    model = block(layer())
    exported = export(model, torch.randn(SHAPE))
    assert set(operators(exported)) <= PORTABLE
    assert_runs_like(exported, model)


def test_attention_needs_no_selection_either():
    model = block(dy.DyReLUC(8))
    exported = EXPORTS["direct"](model, torch.randn(SHAPE))
    assert not {"Where", "IsNaN", "Gather", "BatchNormalization"} & set(operators(exported))
    assert_runs_like(exported, model)


def test_a_dyrelu_is_14_nodes():
    exported = EXPORTS["direct"](block(dy.DyReLUB(8)), torch.randn(SHAPE))
    assert operators(exported).total() == 2 + 14


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (dy.Swish, nn.SiLU),
        (dy.HardSwish, nn.Hardswish),
        (dy.HardSigmoid, nn.Hardsigmoid),
        (dy.Mish, nn.Mish),
    ],
)
def test_swish_family_exports_as_torchs_own(ours, theirs):
    model, x = block(ours()), torch.randn(SHAPE)
    exported, expected = (EXPORTS["direct"](m, x) for m in (model, block(theirs())))
    assert operators(exported) == operators(expected)
    assert_runs_like(exported, model)


class Lines(nn.Module):
    def forward(self, x, slopes, intercepts):
        return functional.max_affine(x, slopes, intercepts)


def without_kernels(module, _):
    def call(*inputs):
        with reference_only():
            return module(*inputs)

    return call


ROUTES = {
    "eager": without_kernels,
    "compiled": lambda module, _: torch.compile(module, fullgraph=True),
    "exported": lambda module, inputs: torch.export.export(module, inputs).module(),
    "traced": lambda module, inputs: torch.jit.trace(module, inputs),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_every_route_keeps_the_rules_for_ties_and_nan(route):
    torch.compiler.reset()
    x = torch.tensor([[[0.0, -1.0, 1.0]]], requires_grad=True)
    y = route(dy.DyReLUB(1), (x,))(x)
    assert y.tolist() == [[[0, 0, 1]]]
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [[[1, 0, 1]]]

    x = torch.ones(1, 4, 1)
    slopes = torch.ones(1, 4, 2, requires_grad=True)
    intercepts = torch.tensor([[[0, 0], [-torch.inf, 0], [0, torch.nan], [torch.nan, 0]]])
    y = route(Lines(), (x, slopes, intercepts))(x, slopes, intercepts).flatten()
    torch.testing.assert_close(y, torch.tensor([1, 1, torch.nan, torch.nan]), equal_nan=True)
    assert torch.autograd.grad(y[:2].sum(), slopes)[0][0, :2].tolist() == [[1, 0], [0, 1]]


def test_forward_mode_gives_a_tie_to_the_first_piece_without_gradients_too():
    x, slopes = torch.zeros(1, 1, 1), torch.tensor([[[3.0, 5.0]]])
    with torch.no_grad():
        _, tangent = torch.func.jvp(lambda x: reference.max_affine(x, slopes), (x,), (x + 1,))
    assert tangent.item() == 3


@pytest.mark.slow
def test_aotinductor_takes_other_sizes(tmp_path):
    model = block(dy.DyReLUB(8))
    with torch.no_grad():
        program = torch.export.export(model, (torch.randn(SHAPE),), dynamic_shapes=SIZES)
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
    compiled = torch._inductor.aoti_load_package(path)
    assert_runs_like(lambda x: [compiled(x)], model)


def with_torchao(model):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    return model


def with_quantize_dynamic(model):
    return torch.ao.quantization.quantize_dynamic(model, {nn.Linear})


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*deprecated")
@pytest.mark.parametrize("quantise", [with_torchao, with_quantize_dynamic])
@pytest.mark.parametrize("kind", [dy.DyReLUB, dy.DyReLUC])
def test_quantisers_reach_the_hyper_function(kind, quantise):
    model, x = block(kind(8)), torch.randn(OTHER_SHAPE)
    quantised = quantise(copy.deepcopy(model))
    exact = model(x)
    for name, layer in quantised[2].named_children():
        assert type(layer.weight) is not nn.Parameter, name
        getattr(model[2], name).register_forward_hook(lambda _, v, __, layer=layer: layer(*v))
    torch.testing.assert_close(quantised(x), model(x))
    assert not torch.equal(model(x), exact)


def test_ptflops_counts_both_linear_layers():
    ptflops = pytest.importorskip("ptflops")
    layer = dy.DyReLUB(64)
    options = {"as_strings": False, "print_per_layer_stat": False, "backend": "pytorch"}
    counted, parameters = ptflops.get_model_complexity_info(layer, (64, 1, 1), **options)
    assert parameters <= counted <= 1.1 * parameters
