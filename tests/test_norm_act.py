"""BatchNormAct and GroupNormAct against torch's own norm followed by the activation."""

import copy

import pytest
import torch
from cases import (
    DTYPES,
    FUSABLE,
    LAYOUTS,
    PREFIXES,
    MaxAffine,
    batch_norm,
    make,
    random_input,
    randomised,
)
from compare import (
    SUM_TOLERANCE,
    assert_close_results,
    assert_matches_reference,
    reference_results,
    results,
)
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.ops import FrozenBatchNorm2d

import dyrelu_cuda as dy

SHAPE = (4, 10, 5, 5)
both_layouts = pytest.mark.parametrize("layout", LAYOUTS)
MODES = {
    "default": {},
    "cumulative": {"momentum": None},
    "no_affine": {"affine": False},
    "no_tracking": {"track_running_stats": False},
    "options": {"momentum": 0.7, "eps": 0.1},
}


@both_layouts
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["dyrelu_a", "dyrelu_b", "swish_channel_beta", "ReLU"])
def test_every_mode_over_several_steps(backend, name, mode, layout):
    module = dy.BatchNormAct(batch_norm(SHAPE, **MODES[mode]), FUSABLE[name](SHAPE))
    module = randomised(module).to(backend.device)
    for training in (True, True, False, True):
        assert_matches_reference(
            module.train(training), random_input(SHAPE, layout, backend.device)
        )
    assert backend.calls["backward"] == 4


def test_tracking_turned_off_after_construction(backend):
    module = make("bn_swish", SHAPE, backend.device)
    module.bn.track_running_stats = False
    for training in (True, False):
        assert_matches_reference(module.train(training), random_input(SHAPE, device=backend.device))
    assert module.bn.num_batches_tracked == 0


def test_constant_channel(backend):
    x = random_input(SHAPE, device=backend.device)
    x[:, 0] = 1234.5
    assert_matches_reference(make("bn_swish", SHAPE, backend.device), x)


def test_strides_that_torchs_batch_norm_misreads(backend):
    shape = (1, 34, 1, 1, 4)
    module = make("bn_ReLU6", shape, backend.device, torch.float64)
    x, grad = (
        random_input((200, 1), device=backend.device, dtype=torch.float64).as_strided(
            shape, strides
        )
        for strides in [(137, 1, 136, 1, 34), (4, 5, 1, 5, 1)]
    )
    expected = assert_matches_reference(module, x, grad)["dx"]
    (recorded,) = torch.autograd.grad(module(x.requires_grad_()), x, grad, create_graph=True)
    torch.testing.assert_close(recorded, expected)


def test_called_twice_before_backward(backend):
    module = make("bn_dyrelu_b", SHAPE, backend.device).bfloat16()
    x = random_input(SHAPE, device=backend.device, dtype=torch.bfloat16).requires_grad_()
    alone = results(copy.deepcopy(module), x, x.detach())["dx"]
    y = module(x)
    module(2 * x)
    assert torch.equal(torch.autograd.grad(y, x, x.detach())[0], alone)


def test_backward_uses_the_running_statistics_of_its_forward(backend):
    module = make("frozen_bn_dyrelu_b", SHAPE, backend.device)
    x = random_input(SHAPE, device=backend.device).requires_grad_()
    expected = results(module, x, x.detach())["dx"]
    y = module(x)
    module.train()(10 * x)
    for create_graph in (False, True):
        (dx,) = torch.autograd.grad(y, x, x.detach(), retain_graph=True, create_graph=create_graph)
        assert_close_results({"dx": dx}, {"dx": expected})


@pytest.mark.parametrize(
    ("spoil", "error"),
    [
        (lambda m, x: x[:, :5], ValueError),
        (lambda m, x: x[0], ValueError),
        (lambda m, x: x[:1, :, :1, :1], ValueError),
        (lambda m, x: x.long(), TypeError),
        (lambda m, x: (setattr(m, "act", dy.DyReLUB(11)), x)[1], ValueError),
        (lambda m, x: (setattr(m.bn, "weight", nn.Parameter(torch.ones(3))), x)[1], ValueError),
        (lambda m, x: (m.bn.running_var.as_strided_((10,), (0,)), x)[1], RuntimeError),
    ],
    ids=["channels", "rank", "one value", "integers", "activation", "weight", "overlap"],
)
def test_refused_call_leaves_the_statistics(spoil, error):
    module = make("bn_dyrelu_b", SHAPE)
    x = spoil(module, random_input(SHAPE))
    before = copy.deepcopy(list(module.buffers()))
    with pytest.raises(error):
        module(x)
    assert all(map(torch.equal, module.buffers(), before))


def test_a_hook_on_either_module_sees_its_output():
    for hooked in ("bn", "act"):
        module, x, seen = make("bn_swish", SHAPE), random_input(SHAPE), []
        expected = {"bn": module.bn(x), "act": module.act(module.bn(x))}
        module.get_submodule(hooked).register_forward_hook(
            lambda *call, to=seen: to.append(call[2])
        )
        torch.testing.assert_close([module(x), *seen], [expected["act"], expected[hooked]])


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("norm", ["bn", "gn"])
def test_attention_runs_after_the_fused_norm(backend, norm, residual):
    chain = PREFIXES[f"residual_{norm}" if residual else norm]
    for module in (
        chain(SHAPE, dy.DyReLUC(10)),
        MaxAffine(SHAPE, attention=True, layer=chain(SHAPE, dy.MaxAffine())),
    ):
        module = randomised(module).to(backend.device)
        assert_matches_reference(module, random_input(SHAPE, device=backend.device))
    assert backend.calls["backward"] == 4


def test_relu6_and_leaky_relu_follow_their_attributes(backend):
    clipped = nn.ReLU6()
    clipped.min_val, clipped.max_val = -0.5, 1
    for act in (clipped, nn.LeakyReLU(-0.3)):
        module = randomised(dy.BatchNormAct(batch_norm(SHAPE), act)).to(backend.device)
        assert_matches_reference(module, random_input(SHAPE, device=backend.device))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("momentum", [0.1, None])
def test_statistics_under_checkpointing(backend, momentum, reentrant):
    """The recomputation counts as a batch, and stops as soon as the last tensor has been saved."""
    plain = nn.Sequential(nn.BatchNorm2d(10, momentum=momentum), nn.SiLU()).to(backend.device)
    fused = dy.BatchNormAct(*copy.deepcopy(plain))
    for step in range(3):
        x = (step + 1) * random_input(SHAPE, device=backend.device).requires_grad_()
        for module in (plain, fused):
            checkpoint(
                module, x.detach().requires_grad_(), use_reentrant=reentrant
            ).sum().backward()
    torch.testing.assert_close(fused.bn.state_dict(), plain[0].state_dict())


def test_counter_that_the_kernel_cannot_write(backend):
    module = make("bn_swish", SHAPE, backend.device)
    module.bn.num_batches_tracked = torch.tensor(2, dtype=torch.int32)
    module(random_input(SHAPE, device=backend.device))
    assert module.bn.num_batches_tracked == 3


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["ReLU", "dyrelu_b"])
def test_frozen_batch_norm(backend, name, dtype):
    """Its float32 buffers make the output of a half input float32."""
    frozen = FrozenBatchNorm2d(10)
    frozen.load_state_dict(randomised(nn.BatchNorm2d(10)).state_dict())
    wide = torch.promote_types(dtype, torch.float32)
    module = randomised(dy.BatchNormAct(frozen, FUSABLE[name](SHAPE))).to(backend.device, wide)
    x, grad = (random_input(SHAPE, device=backend.device, dtype=each) for each in (dtype, wide))
    exact, actual = reference_results(module, x, grad), results(module, x, grad)
    assert actual["y"].dtype == module.bn(x).dtype == wide
    assert_close_results({"dx": actual.pop("dx")}, {"dx": exact.pop("dx")}, SUM_TOLERANCE[dtype])
    assert_close_results(actual, exact, SUM_TOLERANCE[wide])


@both_layouts
@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("groups", [1, 2, 5, 10])
def test_group_norm(backend, groups, affine, layout):
    for shape in (SHAPE, (1, 10, 9001), (2, 10, 2, 3, 2, 2)):
        module = dy.GroupNormAct(nn.GroupNorm(groups, 10, 0.01, affine), nn.SiLU())
        x = random_input(shape, layout, backend.device)
        assert_matches_reference(randomised(module).to(x.device), x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_group_norm_has_the_dtype_that_autocast_gives_torchs(device, dtype):
    module, x = make("gn_swish", SHAPE, device), random_input(SHAPE, device=device, dtype=dtype)
    with torch.autocast(device, dtype):
        assert module(x).dtype == module.act(module.norm(x)).dtype
