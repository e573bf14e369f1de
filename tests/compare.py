"""Compares a module on the kernels with the same module in plain float64 PyTorch."""

import copy

import torch
from backends import reference_only

from dyrelu_cuda._ops.activations import ACTIVATIONS
from dyrelu_cuda.modules.binding import module_of

SUM_TOLERANCE = {
    torch.float64: 1e-12,
    torch.float32: 1e-5,
    torch.float16: 1e-2,
    torch.bfloat16: 1e-2,
}
ELEMENTWISE = tuple(module_of(row) for row in ACTIVATIONS if row.module)


def results(module, x, grad, x_needs_grad=True, forward=None):
    """The output, every gradient and every buffer after one step."""
    x = x.detach().requires_grad_(x_needs_grad)
    y = (module if forward is None else forward)(x)
    leaves = {name: p for name, p in [("x", x), *module.named_parameters()] if p.requires_grad}
    grads = torch.autograd.grad(y, list(leaves.values()), grad) if leaves else []
    named = {f"d{name}": value for name, value in zip(leaves, grads, strict=True)}
    return {"y": y.detach(), **named, **{n: b.clone() for n, b in module.named_buffers()}}


def reference_results(module, x, grad, x_needs_grad=True, dtype=torch.float64):
    module = copy.deepcopy(module)
    with reference_only():
        module = module.double() if dtype == torch.float64 else module
        # In fresh memory, since torch's own BatchNorm misreads some strides.
        x, grad = (t.new_empty(t.shape, dtype=dtype).copy_(t) for t in (x, grad))
        return results(module, x, grad, x_needs_grad)


def distance(value, exact):
    return (value.double() - exact).norm().item()


def assert_close_results(actual, exact, tolerance=SUM_TOLERANCE[torch.float32]):
    assert actual.keys() == exact.keys()
    for name, value in actual.items():
        error, size = distance(value, exact[name]), exact[name].double().norm().item()
        assert error <= tolerance * size, f"{name} is off by {error:.3g} in {size:.3g}"


def mismatches(module, x, grad, x_needs_grad=True, forward=None):
    """The module's results, and what is wrong with each that misses the documented accuracy."""
    before = copy.deepcopy(module)
    exact = reference_results(before, x, grad, x_needs_grad)
    actual, wrong = results(module, x, grad, x_needs_grad, forward), {}
    assert actual["y"].dtype == x.dtype
    assert actual.keys() == exact.keys()
    for name, value in actual.items():
        assert value.shape == exact[name].shape, name
        if isinstance(module, ELEMENTWISE) and name in ("y", "dx"):
            try:
                torch.testing.assert_close(value, exact[name].to(value.dtype))
            except AssertionError as failure:
                wrong[name] = f"{name}: {failure}"
            continue
        # A float32 gradient beside a half input is summed in float32, and held to that.
        error = distance(value, exact[name])
        allowed = SUM_TOLERANCE.get(value.dtype, 0) * exact[name].double().norm().item()
        if not error <= allowed:  # terms may have cancelled
            own = reference_results(before, x, grad, x_needs_grad, x.dtype)[name]
            allowed = max(allowed, 4 * distance(own, exact[name]))
        if not error <= allowed:
            wrong[name] = f"{name} is off by {error:.3g}, more than {allowed:.3g}"
    return actual, wrong


def assert_matches_reference(module, x, grad=None, x_needs_grad=True, forward=None):
    """Holds the module to the documented accuracy, and returns its results."""
    grad = torch.randn_like(x) if grad is None else grad
    actual, wrong = mismatches(module, x, grad, x_needs_grad, forward)
    assert not wrong, "; ".join(wrong.values())
    return actual
