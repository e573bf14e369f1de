"""Other people's models, and checks shared by the tests of the whole-model tools."""

import contextlib
import copy
import importlib.util
import subprocess
import sys
from pathlib import Path
from unittest import mock

import timm
import torch
from torch import nn
from torchvision import models
from torchvision.models.detection.retinanet import RetinaNetHead
from torchvision.ops import FrozenBatchNorm2d

from dyrelu_cuda.tools import run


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
    "regnet_x_400mf": lambda: models.regnet_x_400mf(num_classes=4),
    "retinanet_head": Pyramid,
    "timm_efficientnet_b0": lambda: timm.create_model("efficientnet_b0", num_classes=4),
    "timm_mobilevit_xxs": lambda: timm.create_model("mobilevit_xxs", num_classes=4),
    "timm_resnet18": lambda: timm.create_model("resnet18", num_classes=4),
    "yolo_block": YoloBlock,
}


def images(size=32):
    return torch.randn(4, 3, size, size, dtype=torch.float64)


def build(make):
    """A float64 model whose norms differ from the identity, so that skipping one shows."""
    torch.manual_seed(0)
    model = make().double()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d | nn.GroupNorm | FrozenBatchNorm2d):
            nn.init.uniform_(module.weight, 0.5, 1.5)
            nn.init.normal_(module.bias, std=0.5)
        if isinstance(module, nn.BatchNorm2d | FrozenBatchNorm2d):
            nn.init.normal_(module.running_mean, std=0.1)
            nn.init.uniform_(module.running_var, 0.5, 1.5)
    return model


def with_exact_hardsigmoid(model):
    for module in model.modules():
        if type(module) is nn.Hardsigmoid:  # whose own gradient has only float32's digits of 1/6
            module.forward = lambda x: nn.functional.relu6(x + 3) / 6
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
            inputs, grad = [leaf, *parameters], torch.randn(y.shape).double()
            gradients = torch.autograd.grad(y, inputs, grad, materialize_grads=True)
            buffers = [model.get_buffer(name) for name, _ in stock.named_buffers()]
            results.append(([y], gradients[:1], gradients[1:], buffers))
        for actual, expected in zip(*results, strict=True):
            if expected:
                assert_same(actual, expected)


@contextlib.contextmanager
def counting_fused_calls():
    """List the activation of each chain that a fused method runs as one op."""
    calls, try_fused = [], run.try_fused

    def recording(norm, act, *arguments):
        y = try_fused(norm, act, *arguments)
        if y is not None and type(act) is not nn.Identity:
            calls.append(act)
        return y

    with mock.patch.object(run, "try_fused", recording):
        yield calls


def fused_calls(model, x):
    with counting_fused_calls() as calls:
        copy.deepcopy(model)(x)
    return len(calls)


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


def import_file(path, text, monkeypatch, name="generated"):
    """Write `text` to `path` and import it anew, so that a test can edit or remove the file."""
    path.write_text(text)
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, name, module)
    spec.loader.exec_module(module)
    return module


def import_two_pairs(path, monkeypatch, *, keep_source=True):
    module = import_file(path, TWO_PAIRS, monkeypatch, "two_pairs")
    if not keep_source:
        path.unlink()
    return module.TwoPairs
