"""SyncBatchNorm on gloo ranks on loopback, against one process that has the whole batch."""

import copy
import os
from contextlib import nullcontext
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from backends import reference_only, skip_without_toolkit, using
from cases import make, random_input
from compare import assert_close_results, reference_results, results
from torch import nn

import dyrelu_cuda as dy

SPACE = (6, 5, 4)
NAMES = ["bn_swish_channel_beta", "bn_dyrelu_b", "residual_bn_ReLU", "residual_bn_dyrelu_b"]


def synchronised(module, group=None):
    return nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(module), group)


def compare_with_one_process(
    module, sizes, group=None, dtype=torch.float64, layout="planar", mean=0
):
    shape, rank = (sum(sizes), *SPACE), dist.get_rank(group)
    device = next(module.parameters()).device
    x, grad = (random_input(shape, layout, device, dtype) for _ in range(2))
    x += mean
    exact = reference_results(module, x, grad)
    actual = results(synchronised(module, group), x.split(sizes)[rank], grad.split(sizes)[rank])
    for key, value in actual.items():
        if key in ("y", "dx"):
            exact[key] = exact[key].split(sizes)[rank]
        elif key[0] == "d":  # as DDP would, but for the mean
            dist.all_reduce(value, group=group)
    assert_close_results(actual, exact, 1e-12 if dtype == torch.float64 else 1e-5)


def check_every_chain(sizes, group=None, device="cpu"):
    for name in NAMES:
        for layout in ("planar", "channels_last"):
            module = make(name, (1, *SPACE), device, torch.float64)
            compare_with_one_process(module, sizes, group, layout=layout)


def check_collectives_are_one_each_way():
    calls, all_reduce = [], dist.all_reduce
    module, x = synchronised(make("bn_dyrelu_b", (1, *SPACE))), random_input((2, *SPACE))
    with pytest.MonkeyPatch.context() as patch, using("cpu") as backend:
        patch.setattr(dist, "all_reduce", lambda *a, **k: calls.append(all_reduce(*a, **k)))
        y = module(x.requires_grad_())
        assert len(calls) == 1
        y.sum().backward()
        assert len(calls) == 2
        module.eval()(x).sum().backward()
        assert len(calls) == 2
    assert backend.calls == {"forward": 2, "backward": 2}


def check_gradient_penalty(sizes):
    def penalty_gradient(module, x):
        x = x.detach().requires_grad_()
        (dx,) = torch.autograd.grad(module(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), x)[0]

    module = make("bn_swish", (1, *SPACE), dtype=torch.float64)
    x, rank = random_input((sum(sizes), *SPACE), dtype=torch.float64), dist.get_rank()
    actual = penalty_gradient(synchronised(module), x.split(sizes)[rank])
    with reference_only():
        torch.testing.assert_close(actual, penalty_gradient(module, x).split(sizes)[rank])


def check_ddp(ranks):
    def train(model, x):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

    chain = dy.BatchNormAct(nn.BatchNorm2d(6, momentum=None), dy.DyReLUC(6))
    model = nn.Sequential(nn.Conv2d(6, 6, 1), make("bn_dyrelu_b", (1, *SPACE)), chain).double()
    x, twin = random_input((2 * ranks, *SPACE), dtype=torch.float64), copy.deepcopy(model)
    # In this order, since DDP refuses a CPU model that has a SyncBatchNorm already.
    wrapped = nn.SyncBatchNorm.convert_sync_batchnorm(nn.parallel.DistributedDataParallel(twin))
    train(wrapped, x.chunk(ranks)[dist.get_rank()])
    with reference_only():
        train(model, x)
    torch.testing.assert_close(twin.state_dict(), model.state_dict())


def check_compiled(sizes):
    module, rank = make("bn_swish", (1, *SPACE)), dist.get_rank()
    x, grad = (random_input((sum(sizes), *SPACE)) for _ in range(2))
    exact, twin = reference_results(module, x, grad), synchronised(module)
    forward = torch.compile(twin, fullgraph=True, backend="aot_eager")
    actual = results(twin, x.split(sizes)[rank], grad.split(sizes)[rank], forward=forward)
    own = {key: exact[key].split(sizes)[rank] for key in ("y", "dx")}
    own["bn.running_var"] = exact["bn.running_var"]
    assert_close_results({key: actual[key] for key in own}, own)


def join(rank, ranks, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    timeout = timedelta(minutes=10)  # a rank may have to compile
    dist.init_process_group("gloo", store.as_uri(), timeout, world_size=ranks, rank=rank)


def cuda_rank_main(rank, backend, store):
    join(rank, 2, store)
    with using(backend) as used:
        for sizes in ([3, 1], [2, 0]):
            check_every_chain(sizes, device=used.device)
    assert used.calls["backward"]
    dist.barrier()
    dist.destroy_process_group()


def rank_main(rank, ranks, store):
    join(rank, ranks, store)
    uneven, one_empty = [3, 1, 2][:ranks], [0, 3, 2][:ranks]
    for sizes in ([2] * ranks, uneven, one_empty):
        check_every_chain(sizes)
        far = make("bn_swish", (1, *SPACE))
        compare_with_one_process(far, sizes, dtype=torch.float32, mean=1e6)
        check_gradient_penalty(sizes)
    # One rank without kernels, as where its build failed.
    with reference_only() if rank == 1 else nullcontext():
        check_every_chain(uneven)
    check_collectives_are_one_each_way()
    check_ddp(ranks)
    if ranks == 2:
        check_compiled(uneven)
    else:
        pair = dist.new_group([0, 2])
        if rank != 1:
            check_every_chain([1, 2], pair)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_match_one_process(ranks, tmp_path):
    torch.multiprocessing.spawn(rank_main, (ranks, tmp_path / "store"), nprocs=ranks)


def test_two_ranks_on_the_cuda_kernels(cuda_kernels, tmp_path):
    """With gloo, both can share one GPU."""
    skip_without_toolkit()
    torch.multiprocessing.spawn(cuda_rank_main, (cuda_kernels, tmp_path / "store"), nprocs=2)


def test_without_a_process_group_it_is_a_batch_norm(backend):
    module = make("bn_dyrelu_b", (1, *SPACE), backend.device)
    x, grad = (random_input((3, *SPACE), device=backend.device) for _ in range(2))
    assert_close_results(results(synchronised(module), x, grad), reference_results(module, x, grad))
