"""What backward keeps, and how it behaves when it is misused or repeated."""

import gc

import psutil
import pytest
import torch
from cases import LAYOUTS, OPS, POINTWISE, SKELETONS, make, random_input
from compare import results

SHAPE = (2, 6, 4, 4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", [n for n in OPS if "max_affine" not in n])
def test_backward_keeps_the_input_and_little_else(device, name, dtype):
    shape = (32, 192, 28, 28)
    module, x = make(name, shape, device), torch.ones(shape, device=device, dtype=dtype)
    kept = {}

    def record(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        module(x.requires_grad_())
    assert kept[x.data_ptr()] == x.nbytes
    tensors = 2 if "residual" in name else 1  # the residual, or ReLU's output
    assert sum(kept.values()) <= (tensors + (0.001 if name in POINTWISE else 0.1)) * x.nbytes


@pytest.mark.parametrize("name", SKELETONS)
def test_changing_a_saved_input_raises(backend, name):
    module = make(name, SHAPE, backend.device)
    x = random_input(SHAPE, device=backend.device).requires_grad_()
    for changed in (x, *module.parameters()):
        y = module(x)
        with torch.no_grad():
            changed.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


@pytest.mark.parametrize("name", SKELETONS)
def test_backward_twice_and_output_changed_in_place(backend, name):
    module = make(name, SHAPE, backend.device)
    x, grad = (random_input(SHAPE, device=backend.device) for _ in range(2))
    originals = x.clone(), grad.clone()
    leaves = [x.requires_grad_(), *module.parameters()]
    y = module(x)
    y = y + 1 if name == "residual_bn_ReLU" else y.add_(1)  # as torch's, ReLU needs its output
    first, second = (torch.autograd.grad(y, leaves, grad, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, (*first, x, grad), (*second, *originals)))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["max_affine_attention", "swish_beta", "bn_dyrelu_b", "dyrelu_b"])
def test_thread_count_changes_no_bit(name, layout):
    shape = (6, 20, 90, 90)
    module, x = make(name, shape), random_input(shape, layout)
    threads, found = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            found.append({k: v for k, v in results(module, x, x).items() if k[0] in "yd"})
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["dyrelu_c", "swish_beta", "bn_dyrelu_b"])
def test_ten_thousand_steps_leak_nothing(device, name):
    """A leak of one tensor a step would be 10,000 objects, or 10,000 references to an input."""
    module = make(name, SHAPE, device)
    x = random_input(SHAPE, device=device).requires_grad_()

    def census(steps):
        for _ in range(steps):
            module(x).backward(x.detach())
        gc.collect()
        return len(gc.get_objects()), x._use_count(), resident_bytes(device)

    (objects, uses, memory), (later_objects, later_uses, later_memory) = census(500), census(10_000)
    assert later_objects - objects < 100
    assert later_uses == uses
    assert later_memory - memory < 2**20


def resident_bytes(device):
    if device == "cuda":
        return torch.cuda.memory_allocated()
    return psutil.Process().memory_info().rss
