"""Train one small network on Fashion-MNIST with each activation, and print a table of them."""

from collections.abc import Callable
from pathlib import Path

import torch
from matplotlib.figure import Figure
from tabulate import tabulate
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import dyrelu_cuda
from examples import train
from studies import runs

EPOCHS, BATCH_SIZE, WIDTH, EXPANSION = 4, 128, 8, 3
TIMED_STEPS = 200
WIDER = "ReLU, wider"
# Each contender's name in examples/train.py.
CONTENDERS = {
    "ReLU": "relu",
    "Swish": "swish",
    "Swish-β": "swish_beta",
    "h-Swish": "hardswish",
    "Loss-driven ReLU": "loss_relu",
    "DY-ReLU-A": "dyrelu_a",
    "DY-ReLU-B": "dyrelu_b",
    "DY-ReLU-C": "dyrelu_c",
    "Dynamic Swish": "dynamic_swish",
    WIDER: "relu",
}

Activation = Callable[[int], nn.Module]


def unit(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, activation: Activation) -> None:
        super().__init__()
        wide = EXPANSION * inputs
        self.adds = inputs == outputs and stride == 1
        self.layers = nn.Sequential(
            unit(inputs, wide, 1).append(activation(wide)),
            unit(wide, wide, 3, stride, groups=wide).append(activation(wide)),
            unit(wide, outputs, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x) if self.adds else self.layers(x)


def network(activation: Activation, width: int) -> nn.Module:
    blocks = [(width, width, 1), (width, 2 * width, 2), (2 * width, 2 * width, 1)]
    return nn.Sequential(
        unit(1, width, 3, stride=2).append(activation(width)),
        *(InvertedResidual(*block, activation) for block in blocks),
        unit(2 * width, 8 * width, 1).append(activation(8 * width)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8 * width, train.CLASSES),
    )


def parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def build(name: str, seed: int = 0) -> nn.Module:
    """The wider network is the narrowest with at least as many parameters as DY-ReLU-B's."""
    activation, width = train.ACTIVATIONS[CONTENDERS[name]], WIDTH
    while name == WIDER and parameters(network(activation, width)) < parameters(build("DY-ReLU-B")):
        width += 1
    torch.manual_seed(seed)
    return dyrelu_cuda.fuse(network(activation, width)).to(memory_format=torch.channels_last)


def run(data: Path, name: str, seed: int) -> float:
    training, held_out = train.load_fashion_mnist(data)
    model = build(name, seed)
    train.train(model, training, EPOCHS, BATCH_SIZE, name)
    return train.accuracy(model, held_out)


def costs(name: str, data: train.Split) -> dict[str, str]:
    model = build(name)
    with FlopCounterMode(display=False) as counter:
        model.eval()(data.images[:1])
    some = train.Split(*(tensor[: TIMED_STEPS * BATCH_SIZE] for tensor in data))
    seconds = train.train(model.train(), some, 1, BATCH_SIZE, name)
    return {
        "Parameters": f"{parameters(model):,}",
        "Multiply-adds": f"{counter.get_total_flops() // 2:,}",
        "Step, ms": f"{seconds * 1e3:.1f}",
    }


def draw(accuracies: runs.Accuracies, path: Path) -> None:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for row, values in enumerate(accuracies.values()):
        mean, half_width = runs.interval(values)
        axes.plot(values, [row] * len(values), ".", color="#9ecae1")
        axes.errorbar(mean, row, xerr=half_width, fmt="o", color="#08519c", capsize=3)
    axes.set_yticks(range(len(accuracies)), list(accuracies))
    axes.invert_yaxis()
    axes.set_xlabel("Test accuracy, %: each seed, and the mean with its 95% interval")
    figure.savefig(path, dpi=110)


def main(argv: list[str] | None = None) -> None:
    parser = runs.parser_for(__doc__, "accuracy.json")
    parser.add_argument("--chart", type=Path, default=Path("docs/images/accuracy.png"))
    args = parser.parse_args(argv)
    training, _ = train.load_fashion_mnist(args.data)
    accuracies = runs.run_all(run, CONTENDERS, args)
    draw(accuracies, args.chart)
    # Timed now, one at a time and on all cores.
    rows = [
        {"Activation": name} | runs.compared(values, accuracies["ReLU"]) | costs(name, training)
        for name, values in accuracies.items()
    ]
    print(tabulate(rows, "keys", "github", disable_numparse=True))


if __name__ == "__main__":
    main()
