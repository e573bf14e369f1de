"""A norm's statistics on data that makes a one-pass variance cancel."""

import pytest
import torch
from cases import LAYOUTS, laid_out, make
from compare import SUM_TOLERANCE, assert_close_results, reference_results, results
from torch import nn

import dyrelu_cuda as dy

SHAPE = (4, 3, 20_000)


def with_outliers(x, where, value):
    x[..., where] = value
    return x


def noise():
    return torch.randn(SHAPE, dtype=torch.float64)


def zeros():
    return torch.zeros(SHAPE, dtype=torch.float64)


# The outliers are where a loop might take its pivot: first in a row, a tile, a strip or a pack.
DATA = {
    "mean of a million": lambda: noise() + 1e6,
    "the same with outliers of 0": lambda: with_outliers(noise() + 1e6, [0, 4220, 10740], 0),
    "first element": lambda: with_outliers(noise(), 0, 1e4),
    "first elements among zeros": lambda: with_outliers(zeros(), slice(16), 3.3),
    "last element among zeros": lambda: with_outliers(zeros(), -1, 3.3),
    "one in 8": lambda: with_outliers(zeros() + 0.1, slice(None, None, 8), 1e3),
    "one in 256": lambda: with_outliers(zeros() + 0.1, slice(None, None, 256), 1e3),
    "two levels": lambda: with_outliers(zeros() + 1e3, slice(2500), 1003.3),
    "alternating": lambda: with_outliers(zeros() - 0.7, slice(None, None, 2), 0.7),
    "a ramp": lambda: zeros() + torch.linspace(1e5, 1e5 + 50, SHAPE[2]),
    "samples far apart": lambda: noise() + torch.tensor([1e5, 0, 0, 0])[:, None, None],
}


def normalised(x, dims):
    """In float64, and centred twice, since float64 rounds its first mean too."""
    centred = x.double() - x.double().mean(dims, keepdim=True)
    variance, mean = torch.var_mean(centred, dims, correction=0, keepdim=True)
    return (centred - mean) / (variance + 1e-5).sqrt(), variance


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("data", DATA)
def test_statistics(backend, data, layout, dtype):
    x = laid_out(DATA[data]().to(backend.device, dtype), layout)
    batch = dy.BatchNormAct(nn.BatchNorm1d(3, momentum=1.0), nn.Identity()).to(x.device, dtype)
    group = dy.GroupNormAct(nn.GroupNorm(1, 3), nn.Identity()).to(x.device, dtype)
    (by_batch, variance), (by_group, _) = normalised(x, [0, 2]), normalised(x, [1, 2])
    count = x[:, 0].numel()
    assert_close_results(
        {"batch": batch(x), "variance": batch.bn.running_var, "group": group(x)},
        {
            "batch": by_batch,
            "variance": variance.flatten() * count / (count - 1),
            "group": by_group,
        },
        SUM_TOLERANCE[dtype],
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("data", ["mean of a million", "the same with outliers of 0"])
@pytest.mark.parametrize("name", ["bn_swish", "bn_mish", "gn_swish"])
def test_gradients(backend, name, data, layout):
    module = make(name, SHAPE, backend.device)
    x = laid_out(DATA[data]().to(backend.device, torch.float32), layout)
    grad = torch.randn_like(x)
    exact = reference_results(module, x, grad)
    assert_close_results(results(module, x, grad), exact)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("corner", [1000.0, 0.0], ids=["plain", "outlier"])
def test_dyrelus_pool_at_a_mean_of_1000(backend, corner, layout):
    shape = (8, 6, 40, 40)
    module = make("bn_dyrelu_b", shape, backend.device)
    x = laid_out(torch.randn(shape, device=backend.device) + 1000, layout)
    x[0, :, 0, 0] = corner
    grad = torch.randn_like(x)
    exact = reference_results(module, x, grad)
    assert_close_results(results(module, x, grad), exact)
