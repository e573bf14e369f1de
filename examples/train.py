"""Train a small MobileNet-style network with a chosen activation, and with ReLU beside it.

python examples/train.py                      # DY-ReLU-B on scikit-learn's digits
python examples/train.py --activation swish mish --fuse
python examples/train.py --data /usr/share/datasets/fashion-mnist --epochs 2
python examples/train.py --plot layers.png    # draws what each activation has learnt
torchrun --nproc-per-node 2 examples/train.py
"""

import argparse
import gzip
import os
import statistics
import struct
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

import dyrelu_cuda

CLASSES = 10
RANK = int(os.environ.get("RANK", "0"))
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", "1"))

# Each is made from the number of channels.
ACTIVATIONS: dict[str, Callable[[int], nn.Module]] = {
    "relu": lambda _: nn.ReLU(),
    "dyrelu_a": dyrelu_cuda.DyReLUA,
    "dyrelu_b": dyrelu_cuda.DyReLUB,
    "dyrelu_c": dyrelu_cuda.DyReLUC,
    "dynamic_swish": partial(dyrelu_cuda.DyReLUB, base="swish"),
    "swish": lambda _: dyrelu_cuda.Swish(),
    "swish_beta": lambda channels: dyrelu_cuda.Swish(learnable=True, channels=channels),
    "hardswish": lambda _: dyrelu_cuda.HardSwish(),
    "hardsigmoid": lambda _: dyrelu_cuda.HardSigmoid(),
    "lisht": lambda _: dyrelu_cuda.LiSHT(),
    "mish": lambda _: dyrelu_cuda.Mish(),
    "loss_relu": lambda _: dyrelu_cuda.LossDynamicReLU(),
    "loss_relu_exp": lambda _: dyrelu_cuda.LossDynamicReLU(exponential=True),
}


class Split(NamedTuple):
    images: Tensor  # (N, 1, height, width), from 0 to 1
    labels: Tensor

    def to(self, device: torch.device) -> "Split":
        return Split(self.images.to(device), self.labels.to(device))


def load_digits() -> tuple[Split, Split]:
    """1,797 handwritten digits of 8x8 pixels; every fifth is held out."""
    from sklearn import datasets

    digits = datasets.load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target, dtype=torch.long)
    held_out = torch.arange(len(labels)) % 5 == 0
    return Split(images[~held_out], labels[~held_out]), Split(images[held_out], labels[held_out])


def load_fashion_mnist(folder: Path) -> tuple[Split, Split]:
    def load(prefix: str) -> Split:
        images = read_idx(folder / f"{prefix}-images-idx3-ubyte.gz")
        labels = read_idx(folder / f"{prefix}-labels-idx1-ubyte.gz")
        return Split(images.unsqueeze(1) / 255, labels.long())

    return load("train"), load("t10k")


def read_idx(path: Path) -> Tensor:
    """An IDX file of bytes: its rank is in the fourth byte, then come the sizes and the values."""
    content = bytearray(gzip.decompress(path.read_bytes()))
    rank = content[3]
    shape = struct.unpack_from(f">{rank}I", content, 4)
    return torch.frombuffer(content, dtype=torch.uint8, offset=4 + 4 * rank).view(shape)


def build_network(activation: Callable[[int], nn.Module], image_size: int) -> nn.Module:
    """A stem and three depthwise-separable convolutions."""

    def unit(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Module:
        conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation(outputs))

    layers = [unit(1, 32, 3, stride=2 if image_size > 16 else 1)]
    for inputs, outputs, stride in [(32, 64, 1), (64, 96, 2), (96, 128, 1)]:
        layers += [unit(inputs, inputs, 3, stride, groups=inputs), unit(inputs, outputs, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, CLASSES))


def train(model: nn.Module, data: Split, epochs: int, batch_size: int, name: str) -> float:
    """Returns the mean seconds of a step. Under torchrun the ranks share each batch."""
    device = data.images.device
    network = DistributedDataParallel(model) if dist.is_initialized() else model
    steps = len(data.labels) // batch_size
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=epochs * steps)
    shuffler = torch.Generator().manual_seed(torch.initial_seed())
    step_seconds = []
    with tqdm(total=epochs * steps, desc=name, unit="step", disable=RANK != 0) as progress:
        for _ in range(epochs):
            order = torch.randperm(len(data.labels), generator=shuffler).to(device)
            squared_error = torch.zeros((), device=device)
            for batch in order.split(batch_size)[:steps]:
                images, labels = (tensor[batch[RANK::WORLD_SIZE]] for tensor in data)
                start = time.perf_counter()
                logits = network(images)
                loss = F.cross_entropy(logits, labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                schedule.step()
                progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)  # Waits for the GPU.
                step_seconds.append(time.perf_counter() - start)
                targets = F.one_hot(labels, CLASSES).float()
                squared_error += F.mse_loss(logits.detach().softmax(1), targets)
                progress.update()
            if dist.is_initialized():
                dist.all_reduce(squared_error)  # Every rank must get the same slope.
            dyrelu_cuda.update_loss(model, squared_error / (steps * WORLD_SIZE))
    return statistics.mean(step_seconds[1:] or step_seconds)  # The first may compile.


@torch.no_grad()
def accuracy(model: nn.Module, data: Split) -> float:
    model.eval()
    guesses = torch.cat([model(images).argmax(1) for images in data.images.split(500)])
    return (guesses == data.labels).float().mean().item()


@torch.no_grad()
def plot_layers(model: nn.Module, images: Tensor, path: Path, points: int = 4000) -> None:
    """Each activation's output against its input: a curve if it is static, else a cloud."""
    from matplotlib.figure import Figure

    units = [layer for layer in model.children() if isinstance(layer, nn.Sequential)]
    figure = Figure(figsize=(2 * len(units), 2.4), layout="constrained")
    chooser = torch.Generator().manual_seed(0)
    x = images
    for number, (unit, axes) in enumerate(zip(units, figure.subplots(1, len(units)), strict=True)):
        before = unit.eval()[:-1](x)
        x = unit[-1](before)
        chosen = torch.randint(x.numel(), (points,), generator=chooser)
        inputs, outputs = (values.flatten().cpu()[chosen] for values in (before, x))
        axes.plot(inputs, outputs, ".", markersize=1, alpha=0.4)
        axes.plot([inputs.min(), 0, inputs.max()], [0, 0, inputs.max()], color="red", linewidth=0.8)
        axes.set(title=f"Layer {number + 1}", xlabel="input")
    figure.supylabel("output (red: ReLU)", fontsize="medium")
    figure.savefig(path, dpi=100)


def set_up_device() -> torch.device:
    """This process's GPU, or else the CPU. Joins the process group under torchrun."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    if WORLD_SIZE > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--activation", nargs="+", choices=list(ACTIVATIONS), default=["dyrelu_b"])
    add("--fuse", action="store_true", help="fuse BatchNorm into them; ReLU stays stock PyTorch")
    add("--data", type=Path, help="folder of Fashion-MNIST's idx.gz files (default: digits)")
    add("--epochs", type=int, help="default: 10 on digits, 2 on Fashion-MNIST")
    add("--batch-size", type=int, default=64, help="over all ranks (default: 64)")
    add("--plot", type=Path, metavar="PNG", help="draw the last activation's layers, as trained")
    add("--seed", type=int, default=0)
    args = parser.parse_args(argv)

    try:
        splits = load_fashion_mnist(args.data) if args.data else load_digits()
    except OSError as error:
        parser.error(f"cannot read the images: {error}")
    epochs = (2 if args.data else 10) if args.epochs is None else args.epochs
    if epochs < 1 or not WORLD_SIZE <= args.batch_size <= len(splits[0].labels):
        parser.error(
            f"need --epochs >= 1, --batch-size from {WORLD_SIZE} to {len(splits[0].labels)}"
        )
    device = set_up_device()
    training, held_out = (split.to(device) for split in splits)
    dyrelu_cuda.functional.swish(training.images[:1])  # Build the kernels before the bar starts.

    lines = [f"\n{'activation':14} {'accuracy':>8} {'ms/step':>8}   on {device.type}"]
    for name in dict.fromkeys(["relu", *args.activation]):
        torch.manual_seed(args.seed)
        model = build_network(ACTIVATIONS[name], training.images.shape[-1]).to(device)
        if args.fuse and name != "relu":
            model = dyrelu_cuda.fuse(model)
        seconds = train(model, training, epochs, args.batch_size, name)
        lines.append(f"{name:14} {accuracy(model, held_out):8.1%} {seconds * 1e3:8.1f}")
    if RANK == 0:
        print(*lines, sep="\n")
        if args.plot:
            plot_layers(model, held_out.images[:500], args.plot)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("DYRELU_REQUIRE_KERNELS", "1")  # The times are meant to be the kernels'.
    main()
