"""Fine-tune a pretrained network on Fashion-MNIST, stock beside dynamic, and print a table."""

from pathlib import Path
from typing import NamedTuple

import timm
import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor, nn

from dyrelu_cuda import fuse, make_dynamic
from examples import train
from studies import runs

MODEL = "mobilenetv3_small_100.lamb_in1k"  # timm downloads its weights from Hugging Face.
IMAGE_SIZE, BATCH_SIZE, STEPS, LEARNING_RATE = 64, 64, 250, 1e-3


class Recipe(NamedTuple):
    """Learning rates, as shares of the classifier's. Without a `new` one the model stays stock."""

    pretrained: float
    new: float | None = None


RECIPES = {
    "Stock": Recipe(1),
    "Dynamic": Recipe(1, new=1),
    "Dynamic, new parameters at a tenth of the rate": Recipe(1, new=0.1),
    "Stock, classifier only": Recipe(0),
    "Dynamic, classifier and new parameters only": Recipe(0, new=1),
}


class Enlarge(nn.Module):
    """Makes a small grey image look like those that the network was trained on."""

    def forward(self, images: Tensor) -> Tensor:
        large = F.interpolate((images - 0.45) / 0.225, IMAGE_SIZE, mode="bilinear")
        return large.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)


def fine_tune(network: nn.Module, recipe: Recipe, data: train.Split, seed: int) -> nn.Module:
    model = nn.Sequential(Enlarge(), network)
    head, old = set(network.get_submodule("classifier").parameters()), set(model.parameters())
    if recipe.new is not None:
        make_dynamic(model, data.images[:2])
    groups = []
    for parameter in model.parameters():
        share = 1 if parameter in head else recipe.pretrained if parameter in old else recipe.new
        if parameter.requires_grad_(bool(share)).requires_grad:
            groups.append({"params": [parameter], "lr": LEARNING_RATE * (share or 0)})
    optimizer = torch.optim.AdamW(groups)
    rates = [group["lr"] for group in optimizer.param_groups]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rates, total_steps=STEPS)
    fuse(model).train()
    order = torch.randperm(len(data.labels), generator=torch.Generator().manual_seed(seed))
    for batch in order.split(BATCH_SIZE)[:STEPS]:
        optimizer.zero_grad()
        F.cross_entropy(model(data.images[batch]), data.labels[batch]).backward()
        optimizer.step()
        schedule.step()
    return model


def run(data: Path, name: str, seed: int) -> float:
    training, held_out = train.load_fashion_mnist(data)
    torch.manual_seed(seed)
    network = timm.create_model(MODEL, pretrained=True, num_classes=train.CLASSES)
    return train.accuracy(fine_tune(network, RECIPES[name], training, seed), held_out)


def main() -> None:
    accuracies = runs.run_all(
        run, RECIPES, runs.parser_for(__doc__, "fine_tuning.json").parse_args()
    )
    # Each is compared with the stock model that trains the same pretrained parameters.
    stock = {r.pretrained: accuracies[name] for name, r in RECIPES.items() if r.new is None}
    rows = [
        {"Recipe": name} | runs.compared(values, stock[RECIPES[name].pretrained])
        for name, values in accuracies.items()
    ]
    print(tabulate(rows, "keys", "github", disable_numparse=True))


if __name__ == "__main__":
    main()
