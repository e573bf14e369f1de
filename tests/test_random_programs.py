"""Random module code gives the same outputs, gradients, buffers and errors once converted."""

import contextlib
import copy
import random

import pytest
import torch
from backends import using
from models import build, counting_fused_calls, import_file
from programs import ConsumingWriter, Writer, program

from dyrelu_cuda import DyReLUB, fuse, make_dynamic, replace_activations

PROGRAMS_PER_TEST = 25
SHAPE = (3, 4, 3, 3)


def behaviour(model, stock):
    """What training, eval mode and inference show. `stock` says which tensors to look at."""
    seen = {}
    for training, with_gradients in ((True, True), (False, True), (False, False)):
        torch.manual_seed(1)
        leaf = torch.randn(SHAPE, dtype=torch.float64, requires_grad=True)
        x, step = leaf.clone() if with_gradients else leaf.detach(), {}
        try:
            with torch.set_grad_enabled(with_gradients):
                y = model.train(training)(x)
        except KeyError as error:
            step["error"] = torch.tensor(hash(str(error)))
        else:
            step["output"] = y.detach().clone()
            inputs = [leaf, *(model.get_parameter(name) for name, _ in stock.named_parameters())]
            try:
                grads = torch.autograd.grad(y, inputs, torch.randn_like(y), materialize_grads=True)
                step["gradients"] = torch.cat([grad.flatten() for grad in grads])
            except RuntimeError:
                pass  # it edits what backward needs, or has no graph; `assert_behaves_alike` checks
        step["input afterwards"] = x.detach()
        step |= {name: model.get_buffer(name).clone() for name, _ in stock.named_buffers()}
        seen[training, with_gradients] = step
    return seen


def assert_behaves_alike(converted, stock, text, tolerance=1e-9):
    actual, expected = behaviour(converted, stock), behaviour(stock, stock)
    for mode, step in expected.items():
        for name, value in step.items():
            message = (
                f"{name}, (training, gradients) = {mode}, in\n{text[text.index('class Inner') :]}"
            )
            assert name in actual[mode], message
            error = (actual[mode][name] - value).double().norm()
            assert error <= tolerance * max(value.double().norm(), 1), message
    return sum("gradients" in step for step in expected.values())


def programs(batch, tmp_path, monkeypatch, writer=Writer):
    for seed in range(batch * PROGRAMS_PER_TEST, (batch + 1) * PROGRAMS_PER_TEST):
        text = program(seed, writer)
        yield seed, text, build(import_file(tmp_path / f"p{seed}.py", text, monkeypatch).make)


def batches(quick, total):
    slow = [pytest.param(batch, marks=pytest.mark.slow) for batch in range(quick, total)]
    return pytest.mark.parametrize("batch", [*range(quick), *slow])


@batches(4, 24)
def test_fuse(batch, tmp_path, monkeypatch):
    with_gradients = 0
    with counting_fused_calls() as calls:
        for seed, text, stock in programs(batch, tmp_path, monkeypatch):
            fused = fuse(copy.deepcopy(stock))
            if seed % 3 == 0:
                name = random.Random(seed).choice([name for name, _ in stock.named_modules()])
                for model in (stock, fused):
                    model.get_submodule(name).register_forward_hook(lambda module, x, y: y * 1.5)
            with_gradients += assert_behaves_alike(fused, stock, text)
    assert len(calls) >= PROGRAMS_PER_TEST
    assert with_gradients >= PROGRAMS_PER_TEST // 2


@batches(2, 16)
def test_recompute(batch, tmp_path, monkeypatch):
    with using("cpu") as backend:
        for seed, text, stock in programs(batch, tmp_path, monkeypatch, ConsumingWriter):
            if seed % 2:
                with contextlib.suppress(KeyError):  # the program's own, for this example
                    make_dynamic(stock, torch.randn(SHAPE, dtype=torch.float64))
            recomputing = fuse(copy.deepcopy(stock), recompute=True)
            assert_behaves_alike(recomputing, fuse(stock), text, tolerance=0)
    assert backend.calls["replay"] >= PROGRAMS_PER_TEST


@batches(1, 6)
def test_replace_activations_then_fuse(batch, tmp_path, monkeypatch):
    replaced = 0
    for _, text, stock in programs(batch, tmp_path, monkeypatch):
        model = copy.deepcopy(stock)
        try:
            replace_activations(model, torch.randn(SHAPE, dtype=torch.float64), DyReLUB)
        except KeyError:
            continue  # the program's own, for this example
        replaced += sum(isinstance(module, DyReLUB) for module in model.modules())
        assert_behaves_alike(fuse(model), stock, text)
    assert replaced
