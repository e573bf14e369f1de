"""torch.compile with the real Inductor back end, and the ops that are registered for it."""

import copy
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from cases import CHAINS, LAYOUTS, OPS, SKELETONS, SideBySide, make, random_input
from compare import assert_matches_reference
from torch import nn

import dyrelu_cuda as dy
from dyrelu_cuda._runtime import compiled, registered, router


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture
def registered_calls():
    """Sends every op to the registered kernels, however small, and counts their large results."""
    always = mock.Mock(get=lambda *_: 0)
    with (
        mock.patch.dict(compiled.KERNEL_WINS_FROM, cpu=always, cuda=always),
        mock.patch.object(registered, "_laid_out_like", wraps=registered._laid_out_like) as results,
    ):
        yield results


def every_op(shape, device):
    names = [name for name in OPS if name not in CHAINS and "max_affine" not in name]
    chains = [name for name in SKELETONS if name in CHAINS]
    return SideBySide(make(name, shape, device) for name in names + chains)


def compiled_step(module, x, **options):
    assert_matches_reference(module, x, forward=torch.compile(module, fullgraph=True, **options))


def test_small_inputs_compile_to_the_reference(device):
    shape = (3, 8, 5, 5)
    module = every_op(shape, device)
    module.append(make("max_affine_attention", shape, device))
    with mock.patch.object(registered, "kernels_for", side_effect=AssertionError):
        compiled_step(module, random_input(shape, device=device))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_registered_kernels_under_inductor(device, registered_calls, layout):
    shape = (3, 8, 5, 5)
    module = SideBySide(make(name, shape, device) for name in OPS)
    compiled_step(module, random_input(shape, layout, device))
    assert registered_calls.call_count == 2 * len(OPS) + sum("residual" in name for name in OPS)


def test_dynamic_shapes_compile_once(device):
    module = every_op((3, 8, 5, 6), device)
    compiled_step(module, random_input((3, 8, 5, 6), device=device), dynamic=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        for shape in [(4, 8, 7, 3), (2, 8, 101, 90)]:
            compiled_step(module, random_input(shape, device=device), dynamic=True)


@pytest.mark.parametrize("training", [True, False])
def test_converted_model_between_convolutions(device, registered_calls, training):
    """Inductor chooses the layouts here, and they differ from those that it traced."""
    model = nn.Sequential(
        nn.Conv2d(8, 16, 3, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 16, 1, bias=False),
        nn.BatchNorm2d(16),
        nn.SiLU(),
        nn.Conv2d(16, 8, 3, padding=2),
    ).to(device)
    x = random_input((4, 8, 9, 9), device=device)
    model = dy.fuse(dy.replace_activations(model, x, dy.DyReLUB)).train(training)
    nn.init.normal_(model[2].fc2.weight)
    compiled_step(model, x)
    assert registered_calls.call_count == 4


def test_inference_under_autocast(device, registered_calls):
    shape = (3, 8, 5, 5)
    module = SideBySide(make(name, shape, device) for name in SKELETONS).eval()
    x = random_input(shape, "channels_last", device, torch.bfloat16)
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        y = torch.compile(module, fullgraph=True)(x)
        exact = copy.deepcopy(module).double()(x.double())
    assert y.dtype == torch.bfloat16
    assert (y - exact).norm() <= 1e-2 * exact.norm()


@pytest.mark.parametrize("layout", [*LAYOUTS, "transposed", "channels_last_chunk"])
@pytest.mark.parametrize("name", [*SKELETONS, "max_affine_shared_k5", "frozen_bn_dyrelu_b"])
def test_opcheck(device, registered_calls, name, layout):
    shape = (2, 4, 3, 3)
    module, x = make(name, shape, device), random_input(shape, layout, device).requires_grad_()
    with (
        mock.patch.object(router, "is_compiling", return_value=True),
        mock.patch.object(registered, "forward", wraps=registered.forward) as forward,
        mock.patch.object(registered, "backward", wraps=registered.backward) as backward,
    ):
        y = module(x)
        y.backward(torch.randn_like(y))
    torch.library.opcheck(registered.forward, forward.call_args.args)
    detached = torch.utils._pytree.tree_map_only(
        torch.Tensor, torch.detach, backward.call_args.args
    )
    torch.library.opcheck(registered.backward, detached)


@pytest.mark.slow
def test_first_call_is_compiled_and_the_extension_cache_is_cold(tmp_path):
    script = """
import torch, dyrelu_cuda
torch.manual_seed(0)
layer, x = dyrelu_cuda.DyReLUB(32), torch.randn(8, 32, 32, 32, requires_grad=True)
y = torch.compile(layer, fullgraph=True)(x)
y.sum().backward()
assert torch.equal(y, x.relu()) and torch.equal(x.grad > 0.5, x >= 0)
"""
    environment = os.environ | {"TORCH_EXTENSIONS_DIR": str(tmp_path)}
    root = Path(__file__).parent.parent
    subprocess.run([sys.executable, "-c", script], cwd=root, env=environment, check=True)
    assert list(tmp_path.rglob("dyrelu_core.so"))
