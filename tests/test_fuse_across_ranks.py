"""A fused model with SyncBatchNorm, on two gloo ranks on loopback that do not fuse alike."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from models import assert_same, build
from torch import nn

from dyrelu_cuda import fuse, summary


def make():
    return nn.Sequential(nn.BatchNorm2d(3), nn.SiLU(), nn.BatchNorm2d(3))


def rank_main(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    timeout = timedelta(seconds=120)
    dist.init_process_group("gloo", store.as_uri(), timeout, world_size=2, rank=rank)
    stock = build(make)
    x = torch.randn(4, 3, 5, 5, dtype=torch.float64, requires_grad=True)
    model = fuse(nn.SyncBatchNorm.convert_sync_batchnorm(build(make)))
    share = slice(2 * rank, 2 * rank + 2)
    own = x[share].mT.contiguous().mT if rank else x[share]  # a layout that is left unfused
    assert [chain.fused for chain in summary(model, own).chains] == [rank == 0]
    y, expected = model(own), stock(x)
    assert_same([y], [expected[share]])
    (grad,), (expected_grad,) = (torch.autograd.grad(v.sin().sum(), x) for v in (y, expected))
    assert_same([grad[share]], [expected_grad[share]])
    dist.destroy_process_group()


@pytest.mark.slow
def test_ranks_match_one_process(tmp_path):
    torch.multiprocessing.spawn(rank_main, (tmp_path / "store",), nprocs=2)
