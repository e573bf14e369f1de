"""Seeded random ops, shapes, strides and types. DYRELU_TEST_CASES sets how many, per back end."""

import copy
import os
import random
from collections import Counter

import backends
import cases
import pytest
import torch
from compare import SUM_TOLERANCE, distance, mismatches, reference_results

import dyrelu_cuda as dy

# Of all outputs, the share that may miss the tolerance for being ill-conditioned.
MAX_DISCARDED = 0.002


def flip():
    return random.random() < 0.5


def up_to(most):
    """Log-uniform, since the edge cases are at small sizes."""
    return int((most + 1) ** random.random())


def draw_shape():
    rank = random.randint(0, 3)
    space = [up_to((300, 18, 7)[rank - 1]) for _ in range(rank)]
    return up_to(4), random.choice([up_to(40), random.randint(1, 40), 64, 136]), *space


def draw_view(values):
    """`values` in memory with any order of dimensions, gaps and storage offset."""
    rank = values.dim()
    order = random.choice([range(rank), [0, *range(2, rank), 1], random.sample(range(rank), rank)])
    gap_after = random.choice(order) if flip() else None
    strides, extent = [0] * rank, 1
    for d in reversed(order):
        strides[d] = extent + (d == gap_after)
        extent = strides[d] * values.shape[d]
    offset = flip() * random.randint(0, 9)
    storage = values.new_full((extent + offset,), torch.nan)
    return storage.as_strided(values.shape, strides, offset).copy_(values)


def draw_module(shape):
    k, gate = random.randint(1, 8), random.choice(["sigmoid", "hard"])
    match random.choice(["table", "table", "max_affine", "dyrelu", "chain"]):
        case "table":
            module = random.choice(list(cases.EVERY_KERNEL.values()))(shape)
        case "max_affine":
            module = cases.MaxAffine(shape, k, (flip(), flip()), flip(), flip())
        case "dyrelu":
            module = random.choice([dy.DyReLUA, dy.DyReLUB, dy.DyReLUC])(shape[1], k=k, gate=gate)
        case "chain":
            act = random.choice([dy.DyReLUA, dy.DyReLUB])(shape[1], k=k, gate=gate)
            if flip():
                module = dy.BatchNormAct(cases.batch_norm(shape, affine=flip()), act)
            else:
                module = dy.GroupNormAct(cases.group_norm(shape, affine=flip()), act)
            module = cases.WithResidual(module) if flip() else module
    for parameter in module.parameters():
        parameter.requires_grad_(flip())
    return cases.randomised(module).train(flip())


def ill_conditioned(module, x, grad):
    """The outputs where, a few roundings away, the reference uses a quarter of the tolerance.

    That is so when an element lies on a kink, or terms cancel. With so few elements, the reference
    can be right by luck on the one input.
    """
    wide = torch.promote_types(x.dtype, torch.float32)
    exact = reference_results(module, x, grad)

    def nudged(t):
        t = t.detach().to(wide)
        return t + torch.finfo(wide).eps * (1 + t.abs()) * torch.randn_like(t)

    found = set()
    for _ in range(16):
        twin = copy.deepcopy(module)
        for parameter in twin.parameters():
            parameter.data = nudged(parameter)
        for key, value in reference_results(twin, nudged(x), nudged(grad), dtype=wide).items():
            if 4 * distance(value, exact[key]) > SUM_TOLERANCE[wide] * exact[key].double().norm():
                found.add(key)
    return found


def check_case(names):
    """How many outputs were compared, and how many of those were discarded."""
    shape, dtype = draw_shape(), random.choice(cases.DTYPES)
    module = draw_module(shape).to(torch.promote_types(dtype, torch.float32))
    x, grad = (draw_view(cases.random_input(shape, dtype=dtype)) for _ in range(2))
    norms = dy.BatchNormAct | dy.GroupNormAct
    if x.numel() == shape[1] and any(isinstance(part, norms) for part in module.modules()):
        return {}  # they refuse one value for each channel
    before = copy.deepcopy(module)
    with backends.using(random.choice(names), random.choice([1, 132])) as backend:
        actual, wrong = mismatches(module, x, grad, x_needs_grad=flip())
    assert backend.calls["forward"]
    if wrong:
        print(backend.name, shape, x.stride(), dtype, module, *wrong.values(), sep="\n")
        assert wrong.keys() <= ill_conditioned(before, x, grad)
    return {"compared": len(actual), "discarded": len(wrong)}


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    "names",
    [
        pytest.param(["cpu"], id="cpu"),
        pytest.param(["emulated", "emulated-reversed"], marks=pytest.mark.emulated, id="emulated"),
    ],
)
def test_random_cases(names):
    outputs = Counter()
    for seed in range(int(os.environ.get("DYRELU_TEST_CASES", "300"))):
        random.seed(seed)
        torch.manual_seed(seed)
        outputs.update(check_case(names))
    print(dict(outputs))
    assert outputs["discarded"] <= MAX_DISCARDED * outputs["compared"]
