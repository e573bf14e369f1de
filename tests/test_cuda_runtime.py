"""What only a GPU can show: streams, graphs, cuBLAS, host synchronisation and SyncBatchNorm."""

import copy

import pytest
import torch
import torch.distributed as dist
from cases import LAYOUTS, SKELETONS, make, random_input
from compare import assert_close_results, assert_matches_reference, reference_results, results
from torch import nn

import dyrelu_cuda as dy

pytestmark = pytest.mark.cuda
SHAPE = (4, 24, 57, 57)  # long enough rows for the sums to need a workspace
NAMES = [*SKELETONS, "loss_driven"]

# With 960 channels, fc2's products pass 2^24 multiply-adds at batch 37 and fc1's at batch 146.
products_in_cublas = pytest.mark.parametrize(
    ("name", "shape"),
    [
        pytest.param(name, (batch, 960, 2, 2), id=f"{name}-{layers}")
        for name in ("dyrelu_b", "dyrelu_c", "bn_dyrelu_b")
        for batch, layers in ((40, "fc2"), (160, "both"))
    ],
)


def prepared(name, layout="planar", shape=SHAPE):
    x, grad = (random_input(shape, layout, "cuda") for _ in range(2))
    return make(name, shape, "cuda"), x, grad


def assert_graph_replays(module, x, grad):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        results(module, x, grad)
    with torch.cuda.graph(graph, stream=stream):
        captured = results(module, x, grad)
    with torch.no_grad():
        for tensor in (x, grad, *module.parameters()):
            tensor.mul_(0.7).add_(torch.randn_like(tensor), alpha=0.02)
    dy.update_loss(module, 0.25)
    expected = results(copy.deepcopy(module), x, grad)
    graph.replay()
    assert_close_results(captured, {key: value.double() for key, value in expected.items()})


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", NAMES)
def test_graph_replays_on_new_inputs_and_parameters(name, layout):
    assert_graph_replays(*prepared(name, layout))


@products_in_cublas
def test_graph_replays_products_in_cublas(name, shape):
    assert_graph_replays(*prepared(name, shape=shape))


@pytest.mark.parametrize(("batch", "in_cublas"), [(36, False), (37, True)])
def test_products_go_to_cublas_from_the_size_that_these_tests_assume(batch, in_cublas):
    module, x, grad = prepared("dyrelu_b", shape=(batch, 960, 2, 2))
    with torch.autograd.profiler.profile() as profile:
        results(module, x, grad)
    called = {event.name for event in profile.function_events}
    assert bool(called & {"aten::addmm", "aten::mm"}) == in_cublas


@products_in_cublas
def test_tf32_does_not_reach_products_in_cublas(name, shape):
    module, x, grad = prepared(name, shape=shape)
    exact = reference_results(module, x, grad)
    without = results(copy.deepcopy(module), x, grad)
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        actual = results(module, x, grad)
        assert torch.backends.cuda.matmul.allow_tf32
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
    assert_close_results({"y": actual["y"]}, {"y": exact["y"]})
    # Not against float64: among so many elements, rounding may move one across a kink.
    assert_close_results(actual, {key: value.double() for key, value in without.items()})


@pytest.mark.parametrize("name", NAMES)
def test_kernels_follow_the_current_stream(name):
    module, x, grad = prepared(name)
    expected = results(copy.deepcopy(module), x, grad)
    late, stream = torch.zeros_like(x), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)  # a kernel on any other stream would find the zeros
        actual = results(module, late.copy_(x), grad)
    stream.synchronize()
    assert_close_results(actual, {key: value.double() for key, value in expected.items()})


@pytest.mark.parametrize("name", NAMES)
def test_nothing_waits_for_the_gpu(name):
    module, x, grad = prepared(name)
    results(module, x, grad)
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = results(module, x, grad)["y"]
        for loss in (0.5, torch.tensor(0.5), y.square().mean()):
            dy.update_loss(module, loss)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert y.isfinite().all()


@pytest.mark.parametrize("name", SKELETONS)
def test_last_gpu_while_the_first_is_current(name):
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    assert_matches_reference(
        make(name, (3, 8, 5, 5), device), random_input((3, 8, 5, 5), device=device)
    )
    assert torch.cuda.current_device() == 0


def test_parameters_left_on_the_cpu_are_refused():
    for name in ("dyrelu_b", "swish_beta", "bn_swish"):
        with pytest.raises(ValueError, match="device, cuda:0, got cpu"):
            make(name, SHAPE)(random_input(SHAPE, device="cuda"))


def test_sync_batch_norm(tmp_path, monkeypatch):
    module, x, grad = prepared("bn_swish")
    exact = reference_results(module, x, grad)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        converted = nn.SyncBatchNorm.convert_sync_batchnorm(module)
        assert type(converted.bn) is nn.SyncBatchNorm
        assert_close_results(results(converted, x, grad), exact)
    finally:
        dist.destroy_process_group()
