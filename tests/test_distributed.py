"""Two gloo ranks on loopback get the gradients of one process that sees all the data."""

import os

import pytest
import torch
import torch.distributed as dist
from cases import OPS, SideBySide, make, random_input, randomised
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchvision.models.resnet import BasicBlock

import dyrelu_cuda as dy

SHAPE, RANKS = (4, 8, 5, 5), 2


def model_and_data():
    torch.manual_seed(0)
    names = [name for name in OPS if name == "max_affine_shared_k5" or "max_affine" not in name]
    block = dy.replace_activations(BasicBlock(8, 8), torch.randn(SHAPE), dy.DyReLUB)
    model = nn.Sequential(
        nn.Conv2d(8, 8, 1),
        SideBySide(make(name, SHAPE) for name in names),
        randomised(dy.fuse(block)),
        nn.Conv2d(8, 8, 1),  # It needs the block's output before FSDP gathers the block's weights.
    )
    return model.double().eval(), random_input(SHAPE, dtype=torch.float64)


def train(model, x):
    """Two steps, since DDP reports an unused parameter on the second."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    for _ in range(2):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return [parameter.grad for parameter in model.parameters()]


def rank_main(rank, wrapper, recompute, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=RANKS)
    expected = train(*model_and_data())
    model, x = model_and_data()
    if recompute:
        dy.fuse(model, recompute=True)
    if wrapper == "ddp":
        grads = train(nn.parallel.DistributedDataParallel(model), x.chunk(RANKS)[rank])
    else:
        mesh = init_device_mesh("cpu", (RANKS,))
        # Whole layers, a linear layer inside one, half of a fused pair, and the rest as the root.
        for part in (model[1][0], model[1][1].fc2, model[2].bn1, model[2], model):
            fully_shard(part, mesh=mesh)
        grads = [grad.full_tensor() for grad in train(model, x.chunk(RANKS)[rank])]
    torch.testing.assert_close(grads, expected, rtol=1e-9, atol=1e-9)
    dist.destroy_process_group()


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
@pytest.mark.parametrize("recompute", [False, True])
def test_two_ranks_match_one_process(wrapper, recompute, tmp_path):
    torch.multiprocessing.spawn(rank_main, (wrapper, recompute, tmp_path / "store"), nprocs=RANKS)
