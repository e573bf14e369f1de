"""examples/train.py learns, with every activation, on both data sets and under torchrun."""

import gzip
import os
import re
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from backends import using
from matplotlib.image import imread
from torch.nn.functional import cross_entropy

import dyrelu_cuda
from examples import train

ROOT = Path(__file__).parent.parent


def accuracies(output):
    return {name: float(value) for name, value in re.findall(r"^(\w+) +([\d.]+)%", output, re.M)}


def write_idx(path, values):
    header = struct.pack(f">4B{values.dim()}I", 0, 0, 8, values.dim(), *values.shape)
    path.write_bytes(gzip.compress(header + values.numpy().tobytes()))


@pytest.fixture(scope="module")
def few_digits():
    return train.Split(*(tensor[:64] for tensor in train.load_digits()[0]))


def test_fused_dyrelu_learns_the_digits_beside_relu(capsys):
    train.main(["--epochs", "3", "--fuse"])
    results = accuracies(capsys.readouterr().out)
    assert list(results) == ["relu", "dyrelu_b"]
    assert min(results.values()) > 80


@pytest.mark.parametrize("name", train.ACTIVATIONS)
def test_training_reaches_every_weight_and_buffer(name, few_digits):
    torch.manual_seed(0)
    model = train.build_network(train.ACTIVATIONS[name], image_size=8)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    train.train(model, few_digits, epochs=1, batch_size=16, name=name)
    for key, value in model.state_dict().items():  # With the loss-driven β among them.
        assert value.isfinite().all(), key
        assert not torch.equal(value, before[key]), key


@pytest.mark.parametrize("name", ["dyrelu_b", "dyrelu_c", "swish_beta"])
def test_losses_on_the_cuda_kernels_are_those_on_the_cpus(
    cuda_kernels, name, few_digits, monkeypatch
):
    def losses(backend):
        found = []
        monkeypatch.setattr(
            F, "cross_entropy", lambda *a: found.append(cross_entropy(*a)) or found[-1]
        )
        torch.manual_seed(0)
        model = dyrelu_cuda.fuse(train.build_network(train.ACTIVATIONS[name], image_size=8))
        with using(backend) as used:
            data = few_digits.to(torch.device(used.device))
            train.train(model.to(used.device), data, epochs=1, batch_size=16, name=name)
        assert used.calls["backward"] >= 7 * len(found)  # every activation, in every step
        return [loss.item() for loss in found]

    on_cuda, on_cpu = losses(cuda_kernels), losses("cpu")
    assert len(on_cpu) == 4
    assert on_cuda == pytest.approx(on_cpu, rel=1e-4)


def test_draws_what_the_layers_learnt(tmp_path):
    train.main(["--epochs", "1", "--fuse", "--plot", str(tmp_path / "layers.png")])
    picture = imread(tmp_path / "layers.png")
    assert (picture[..., 2] > picture[..., 0] + 0.2).sum() > 1000  # the blue points


def test_reads_idx_files(tmp_path):
    images = torch.randint(256, (6, 28, 28), dtype=torch.uint8)
    labels = torch.arange(6, dtype=torch.uint8)
    for prefix, part in (("train", slice(4)), ("t10k", slice(4, 6))):
        write_idx(tmp_path / f"{prefix}-images-idx3-ubyte.gz", images[part])
        write_idx(tmp_path / f"{prefix}-labels-idx1-ubyte.gz", labels[part])
    training, held_out = train.load_fashion_mnist(tmp_path)
    assert torch.equal(training.images, images[:4, None] / 255)
    assert held_out.labels.tolist() == [4, 5]


def test_names_the_missing_file(tmp_path, capsys):
    with pytest.raises(SystemExit):
        train.main(["--data", str(tmp_path)])
    assert "train-images-idx3-ubyte.gz" in capsys.readouterr().err


@pytest.mark.slow
def test_runs_under_torchrun():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    example = ["examples/train.py", "--activation", "loss_relu", "--epochs", "3"]
    env = {
        "PYTHONPATH": str(ROOT),
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    result = subprocess.run(
        [*launcher, *loopback, *example],
        cwd=ROOT,
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("accuracy") == 1
    assert accuracies(result.stdout)["loss_relu"] > 80
