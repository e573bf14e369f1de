"""A ROCm build of torch, which presents AMD GPUs as "cuda" devices."""

import pytest
import torch

from dyrelu_cuda import loader
from dyrelu_cuda.__main__ import main


@pytest.mark.slow
def test_self_check_says_so_and_checks_the_cpu(monkeypatch, capsys):
    loader.load_core()  # Before the versions change: they are part of the core's cache key.
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    monkeypatch.setenv("DYRELU_REQUIRE_KERNELS", "1")
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (9, 4))
    assert main() == 0
    report = capsys.readouterr().out
    assert "ROCm 7.1: AMD GPUs have no kernels" in report
    assert "GPU architectures: none" in report
    assert "\ncpu " in report
    assert "\ncuda " not in report
