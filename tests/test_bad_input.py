"""Bad arguments get an error that names them, from Python and from the native entries alike."""

import copy
import dataclasses
import math
from contextlib import nullcontext

import pytest
import torch
from backends import intercepting, reference_only
from cases import SKELETONS, make, random_input
from torch import nn

import dyrelu_cuda as dy
from dyrelu_cuda import loader
from dyrelu_cuda.functional import dyrelu, max_affine, mish, squeeze_excite, swish

X, LINES = torch.ones(2, 4, 3), torch.ones(2, 4, 2)
WEIGHTS = [p.detach() for p in dy.DyReLUB(4).parameters()]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mish(X.long()), TypeError, "x must be float32.*got torch.int64"),
        (lambda: mish(X.cfloat()), TypeError, "got torch.complex64"),
        (lambda: mish([1.0]), TypeError, "x must be a tensor, got list"),
        (lambda: mish(None), TypeError, "x must be a tensor, got NoneType"),
        (lambda: swish(X, torch.ones(1, 1)), ValueError, r"\(1,\) or \(C,\), got \(1, 1\)"),
        (lambda: swish(X, torch.ones(1).int()), TypeError, "beta.*got torch.int32"),
        (lambda: max_affine(X, None), TypeError, "slopes must be a tensor"),
        (lambda: max_affine(X, LINES[0, 0, 0]), ValueError, r"slopes must have shape.*got \(\)"),
        (lambda: max_affine(X.view(2, 4, 3, 1, 1, 1), LINES), ValueError, "0 to 3 spatial"),
        (lambda: dyrelu(X, *WEIGHTS[:3], None), TypeError, "fc2.bias must be a tensor"),
        (lambda: dyrelu(X, *WEIGHTS[:3], X[0, 0]), ValueError, r"fc2.bias.*\(16,\).*got \(3,\)"),
        (lambda: dyrelu(X, *WEIGHTS, X[0, :, 0]), ValueError, r"attention.weight.*\(1, 4\)"),
        (lambda: dyrelu(X, *WEIGHTS, lambda_a=X[0, 0, 0]), TypeError, "lambda_a must be a number"),
        (lambda: dyrelu(X, *WEIGHTS, init_slopes=[1, math.inf]), ValueError, "init_slopes.*finite"),
        (lambda: dyrelu(X, *WEIGHTS, divisor=0.0), ValueError, "divisor must be positive"),
        (lambda: swish(X, torch.ones(3)), ValueError, r"3 channels.*\(2, 4, 3\)"),
        (lambda: swish(X[0, 0], torch.ones(3)), ValueError, r"3 channels.*\(3,\)"),
        (lambda: swish(X, torch.ones(4, 1)), ValueError, r"\(1,\) or \(C,\), got \(4, 1\)"),
        (lambda: swish(X, torch.ones(1, device="meta")), ValueError, "device, cpu, got meta"),
        (lambda: swish(X, "1"), TypeError, "beta must be a number, got str"),
        (lambda: swish(X, math.nan), ValueError, "beta must be finite"),
        (lambda: max_affine(X[0, 0], LINES), ValueError, r"\(N, C, \*spatial\).*got \(3,\)"),
        (lambda: max_affine(X, LINES[:, :3]), ValueError, r"4 or 1, K\).*got \(2, 3, 2\)"),
        (lambda: max_affine(X, torch.ones(1, 1, 9)), ValueError, "1 to 8, got 9"),
        (lambda: max_affine(X, torch.ones(1, 1, 0)), ValueError, "1 to 8, got 0"),
        (lambda: max_affine(X, LINES, LINES[..., :1]), ValueError, "2 pieces.*got 1"),
        (lambda: max_affine(X, LINES.int()), TypeError, "slopes.*got torch.int32"),
        (lambda: max_affine(X, LINES, None, X), ValueError, r"\(2, 1, 3\).*got \(2, 4, 3\)"),
        (lambda: dyrelu(X, *WEIGHTS, init_slopes=[1.0]), ValueError, "k=1 values, got 2"),
        (lambda: dyrelu(X, *WEIGHTS[:2], *WEIGHTS[:2][::-1]), ValueError, "fc2.weight.*matrix"),
        (
            lambda: squeeze_excite(X, *WEIGHTS),
            ValueError,
            r"fc2.weight.*\(1 or 4, 4\), got \(16, 4\)",
        ),
        (
            lambda: squeeze_excite(X, *WEIGHTS[:2], WEIGHTS[0], X[0, 0]),
            ValueError,
            r"fc2.bias.*\(4,\)",
        ),
        (lambda: squeeze_excite(X, *WEIGHTS, activation="gelu"), ValueError, "'silu', got 'gelu'"),
        (lambda: dy.GroupNormAct(nn.BatchNorm1d(4), nn.ReLU()), TypeError, "got BatchNorm1d"),
        (lambda: dy.BatchNormAct(nn.GroupNorm(2, 4), nn.ReLU()), TypeError, "got GroupNorm"),
        (
            lambda: dy.GroupNormAct(nn.GroupNorm(2, 6), nn.ReLU())(X),
            ValueError,
            r"6 channels.*\(2, 4, 3\)",
        ),
        (
            lambda: dy.GroupNormAct(nn.GroupNorm(3, 6, affine=False), nn.ReLU())(X),
            ValueError,
            "multiple of 3 channels",
        ),
        (lambda: dy.BatchNormAct(nn.BatchNorm1d(4), nn.ReLU())(X, X), TypeError, "by keyword"),
        (lambda: dy.BatchNormAct(nn.BatchNorm1d(4), dy.MaxAffine())(X), TypeError, "slopes"),
        (lambda: setattr(dy.DyReLUC(4), "temperature", 0), ValueError, "must be positive"),
        (lambda: dy.DyReLUB(5)(X), ValueError, r"5 channels.*\(2, 4, 3\)"),
        (lambda: dy.DyReLUB(4)(X.view(2, 4, 3, 1, 1, 1)), ValueError, "0 to 3 spatial"),
        (lambda: dy.DyReLUA(0), ValueError, "channels must be at least 1, got 0"),
        (lambda: dy.DyReLUA(4.0), TypeError, "channels must be an integer"),
        (lambda: dy.DyReLUA(4, k=9), ValueError, "1 to 8, got 9"),
        (lambda: dy.DyReLUA(4, reduction=0), ValueError, "reduction"),
        (lambda: dy.DyReLUA(4, hidden=-1), ValueError, "hidden"),
        (lambda: dy.DyReLUA(4, gate="soft"), ValueError, "'sigmoid' or 'hard', got 'soft'"),
        (lambda: dy.DyReLUA(4, init_slopes=[1]), ValueError, "k=2 values, got 1"),
        (lambda: dy.DyReLUC(4, temperature=0), ValueError, "temperature must be positive"),
        (lambda: dy.DyReLUC(4, divisor=-1), ValueError, "divisor must be positive"),
        (lambda: dy.Swish(1.5), TypeError, "inplace must be True or False, got 1.5"),
        (lambda: dy.Mish(64), TypeError, "inplace"),
        (lambda: dy.Swish(beta=torch.ones(3), channels=4), ValueError, r"\(4,\), got \(3,\)"),
        (lambda: dy.LossDynamicReLU(1.0), ValueError, "between 0 and 1"),
        (lambda: dy.LossDynamicReLU().update(X), ValueError, "one element"),
        (lambda: dy.LossDynamicReLU().update(None), TypeError, "number or a tensor"),
        (lambda: dy.BatchNormAct(nn.LayerNorm(4), nn.ReLU()), TypeError, "got LayerNorm"),
        (lambda: dy.BatchNormAct(nn.BatchNorm1d(4), nn.GELU()), TypeError, "got GELU"),
        (
            lambda: dy.BatchNormAct(nn.BatchNorm1d(4), dy.DyReLUB(5)),
            ValueError,
            "4 channels, got 5",
        ),
    ],
)
@pytest.mark.parametrize("path", [nullcontext, reference_only], ids=["kernels", "reference"])
def test_python_entries(call, error, message, path):
    with path(), pytest.raises(error, match=message):
        call()


def test_a_refused_call_leaves_the_statistics():
    pair = dy.BatchNormAct(nn.BatchNorm1d(4), dy.Swish(beta=torch.ones(3)))
    before = copy.deepcopy(pair.state_dict())
    with pytest.raises(ValueError, match="3 channels"):
        pair(X)
    torch.testing.assert_close(pair.state_dict(), before, rtol=0, atol=0)


def native_calls(name):
    """A valid call to each of the op's two native entries."""
    shape, calls = (3, 6, 5, 4), []

    def record(_, entry, arguments):
        calls.append((entry, arguments))
        return entry(*arguments)

    with intercepting(record):
        make(name, shape)(random_input(shape).requires_grad_()).sum().backward()
    return calls


def freed(tensor):
    copy = tensor.detach().clone()
    copy.untyped_storage().resize_(0)
    return copy


def spoilt_variants(value):
    """Each way of spoiling one tensor within `value`."""
    if isinstance(value, torch.Tensor):
        yield from (torch._to_functional_tensor(value.detach()), freed(value))
        if value.is_floating_point():
            yield from (value.long(), value.to("meta"), value[:0])
            yield value.repeat_interleave(11, -1 if value.dim() < 4 else 1)
    elif dataclasses.is_dataclass(value):
        for name in value.__slots__:
            for bad in spoilt_variants(getattr(value, name)):
                yield dataclasses.replace(value, **{name: bad})
    elif isinstance(value, (list, tuple)):
        for i, item in enumerate(value):
            yield from ([*value[:i], bad, *value[i + 1 :]] for bad in spoilt_variants(item))


@pytest.mark.sanitizer
@pytest.mark.parametrize("name", [n for n in SKELETONS if n not in ("swish", "swish_beta")])
def test_native_entries(name):
    refused = 0
    for entry, arguments in native_calls(name):
        for spoilt in spoilt_variants(arguments):
            with pytest.raises((TypeError, ValueError)):
                entry(*spoilt)
            refused += 1
    assert refused >= 30


@pytest.mark.sanitizer
@pytest.mark.parametrize("name", ["swish_channel_beta", "bn_dyrelu_b", "bn_max_affine"])
@pytest.mark.parametrize(
    ("dtype", "functor"),
    [(torch.bfloat16, "Swish"), (torch.float32, "Gain"), (torch.float32, "HardTanh")],
)
def test_native_entries_refuse_another_ops_kernels(name, dtype, functor):
    others = loader.kernels_for("cpu", dtype, functor)
    for entry, arguments in native_calls(name):
        with pytest.raises((TypeError, ValueError), match=r"these kernels"):
            getattr(others, entry.__name__)(*arguments)


def test_kernels_need_a_real_back_end_and_library(tmp_path):
    core = loader.load_core()
    library = loader.build(loader.library_recipe("cpu", torch.float32, "SiLU"))
    with pytest.raises(ValueError, match="PyCapsule"):
        core.Kernels(1234, str(library))
    for other, cause in (
        (tmp_path / "none.so", "none.so"),
        (loader.build(loader.core_recipe()), "dyrelu_library"),
    ):
        with pytest.raises(RuntimeError, match=cause):
            core.Kernels(core.backend, str(other))


@pytest.mark.parametrize("convert", [torch._to_functional_tensor, torch.Tensor.to_sparse])
def test_functional_and_sparse_tensors_are_refused(convert):
    with pytest.raises(TypeError, match="ordinary dense tensor"):
        mish(convert(X))


@pytest.mark.parametrize(
    "after", [torch.sgn, lambda y: nn.functional.embedding(torch.tensor([1]), y, sparse=True)]
)
def test_zero_and_sparse_gradients_from_autograd(after):
    x = torch.randn(3, 4, requires_grad=True)
    ours, torchs = (torch.autograd.grad(after(f(x)).sum(), x)[0] for f in (swish, nn.SiLU()))
    torch.testing.assert_close(ours, torchs.to_dense())


def test_lazily_negated_views_are_read_with_their_sign():
    x = torch.randn(2, 4, 3, dtype=torch.cfloat).conj().imag
    assert x.is_neg()
    for negated in (x, torch._neg_view(x.resolve_neg().contiguous())):
        assert torch.equal(max_affine(negated, negated), max_affine(*[negated.resolve_neg()] * 2))
