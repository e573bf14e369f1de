import os
import random

# Workers that each took every core would spend their time waiting for one another's threads.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    os.environ.setdefault("OMP_NUM_THREADS", "2")

import numpy as np
import pytest
import torch

os.environ.setdefault("DYRELU_REQUIRE_KERNELS", "1")

import backends

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU is visible")
CUDA = pytest.param("cuda", marks=pytest.mark.cuda)
EMULATED = [pytest.param(n, marks=pytest.mark.emulated) for n in ("emulated", "emulated-reversed")]


def pytest_configure(config):
    for marker in (
        "cuda: needs a GPU",
        "emulated: runs the CUDA kernels on the CPU",
        "every_kernel: together, these launch each kernel that an op can reach",
        "sanitizer: the subset that also runs under memory checkers",
        "slow: runs with --all",
        "huge: more than 2^31 elements; runs with --huge",
    ):
        config.addinivalue_line("markers", marker)
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    if backends.SANITIZED:
        backends.sanitize_every_build()


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="add the slow tests, as CI does")
    parser.addoption("--huge", action="store_true", help="run the tests that need 16 GB of memory")


def is_slow(item):
    """The second thread order is there for barriers, which the loops' own tests reach."""
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    repeats = parameters.get("backend") == "emulated-reversed"
    return item.get_closest_marker("slow") or (repeats and not item.get_closest_marker("sanitizer"))


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=list(filter(is_slow, items)))
        items[:] = [item for item in items if not is_slow(item)]
    for item in items:
        if item.get_closest_marker("cuda"):
            item.add_marker(needs_gpu)
        if item.get_closest_marker("huge") and not config.getoption("--huge"):
            item.add_marker(pytest.mark.skip(reason="needs --huge"))


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", *EMULATED, CUDA])
def backend(request):
    """Each back end in turn. A test fails if it never reached that back end's kernels."""
    with backends.using(request.param) as backend:
        yield backend
        assert backend.calls["forward"], "no kernel ran"
        assert not backend.emulated or backends.load_emulator().launches()


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    return request.param


@pytest.fixture(params=[EMULATED[0], CUDA])
def cuda_kernels(request):
    """The name of each back end that runs the CUDA kernels."""
    return request.param
