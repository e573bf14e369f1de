"""Other people's models, and checks shared by the tests of the whole-model tools."""

import copy
import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import timm
import torch
from torch import nn
from torchvision import models
from torchvision.models.detection.retinanet import RetinaNetHead

from dyrelu_cuda.modules import norm_act


class YoloConv(nn.Module):
    shared_act = nn.SiLU(inplace=True)

    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        self.bn = nn.BatchNorm2d(outputs)
        self.act = self.shared_act

    def forward(self, x):
        return self.act(self.bn(self.conv(x)))

    def forward_fuse(self, x):
        """What YOLO runs once it has folded `bn` into `conv`."""
        return self.act(self.conv(x))


class YoloBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = YoloConv(3, 8)
        self.narrow = YoloConv(8, 4)
        self.wide = YoloConv(4, 8)

    def forward(self, x):
        x = self.stem(x)
        return x + self.wide(self.narrow(x))


class Pyramid(nn.Module):
    """A RetinaNet head on three levels, of which the last has one position."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 1)
        self.head = RetinaNetHead(8, num_anchors=1, num_classes=4, norm_layer=nn.BatchNorm2d)

    def forward(self, x):
        levels = [nn.functional.adaptive_avg_pool2d(self.stem(x), size) for size in (8, 4, 1)]
        return torch.cat(list(self.head(levels).values()), dim=1).flatten(1)


MODELS = {
    "mobilenet_v2": lambda: models.mobilenet_v2(num_classes=4),
    "mobilenet_v3_large": lambda: models.mobilenet_v3_large(num_classes=4),
    "efficientnet_b0": lambda: models.efficientnet_b0(num_classes=4),
    "resnet18": lambda: models.resnet18(num_classes=4),
    "retinanet_head": Pyramid,
    "timm_efficientnet_b0": lambda: timm.create_model("efficientnet_b0", num_classes=4),
    "timm_mobilevit_xxs": lambda: timm.create_model("mobilevit_xxs", num_classes=4),
    "yolo_block": YoloBlock,
}


def images(size=32):
    return torch.randn(4, 3, size, size, dtype=torch.float64)


def build(make):
    """A float64 model whose BatchNorms differ from the identity, so that skipping one shows."""
    torch.manual_seed(0)
    model = make().double()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            nn.init.uniform_(module.weight, 0.5, 1.5)
            nn.init.normal_(module.bias, std=0.5)
            nn.init.normal_(module.running_mean, std=0.1)
            nn.init.uniform_(module.running_var, 0.5, 1.5)
    return model


def assert_same(actual, expected):
    """Compare lists of float64 tensors as one vector: some gradients are zero but for rounding."""
    actual, expected = (torch.cat([t.flatten() for t in side]) for side in (actual, expected))
    assert expected.norm() > 0
    assert (actual - expected).norm() <= 1e-9 * expected.norm()


def assert_same_results(converted, stock, x):
    """Outputs, gradients and running statistics agree, in training and in eval mode."""
    for training in (True, False):
        results = []
        for model in (converted, stock):
            torch.manual_seed(1)  # the same dropout and stochastic depth
            leaf = x.clone().requires_grad_()
            y = model.train(training)(leaf.clone())
            parameters = [model.get_parameter(name) for name, _ in stock.named_parameters()]
            gradients = torch.autograd.grad(y, [leaf, *parameters], torch.randn(y.shape).double())
            buffers = [model.get_buffer(name) for name, _ in stock.named_buffers()]
            results.append(([y], gradients[:1], gradients[1:], buffers))
        for actual, expected in zip(*results, strict=True):
            if expected:
                assert_same(actual, expected)


def fused_calls(model, x):
    """Count the BatchNorm and activation pairs that one forward pass hands to a kernel."""
    results = []
    try_kernel = norm_act.run

    def recording(*arguments):
        y = try_kernel(*arguments)
        results.extend([y] * (len(arguments) > 3))  # the calls that have a norm
        return y

    with mock.patch.object(norm_act, "run", recording):
        copy.deepcopy(model)(x)
    if os.environ.get("DYRELU_REQUIRE_KERNELS") == "1":
        assert all(result is not None for result in results)
    return len(results)


def output_in_new_process(model, x, folder):
    torch.save((model, x), folder / "model.pt")
    script = (
        "import sys, torch; sys.path[:0] = sys.argv[1:];"
        "model, x = torch.load('model.pt', weights_only=False); torch.save(model(x), 'y.pt')"
    )
    tests = Path(__file__).parent
    subprocess.run([sys.executable, "-c", script, tests.parent, tests], cwd=folder, check=True)
    return torch.load(folder / "y.pt")


TWO_PAIRS = """
from torch import nn

class TwoPairs(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn1, self.bn2, self.relu = nn.BatchNorm2d(3), nn.BatchNorm2d(3), nn.ReLU()

    def forward(self, x):
        x = self.relu(self.bn1(x))
        return self.relu(self.bn2(x))
"""


def import_two_pairs(path, monkeypatch, *, keep_source=True):
    """Import `TWO_PAIRS` anew from `path`, so that a test can edit or remove the file."""
    path.write_text(TWO_PAIRS)
    spec = importlib.util.spec_from_file_location("two_pairs", path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "two_pairs", module)
    spec.loader.exec_module(module)
    if not keep_source:
        path.unlink()
    return module.TwoPairs
