"""Random module code from a small grammar, aimed at what putting a norm off could get wrong."""

import random

HEADER = """
import contextlib

import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d, DropPath
from torch import nn


def edit(x):
    return x.mul_(0.5)


def fail(x):
    if x.sum() > 0:
        raise KeyError("chosen by the data")
    return x


class Base(nn.Module):
    def __init__(self, child=None):
        super().__init__()
        self.child = child or nn.Identity()
        self.conv1, self.conv2 = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 3, padding=1)
        self.bn1, self.bn2 = nn.BatchNorm2d(4), nn.BatchNorm2d(4, momentum=None)
        self.gn, self.timm = nn.GroupNorm(2, 4), BatchNormAct2d(4, apply_act=False)
        self.relu, self.relu_inplace = nn.ReLU(), nn.ReLU(inplace=True)
        self.silu, self.silu_inplace = nn.SiLU(), nn.SiLU(inplace=True)
        self.leaky, self.tanh = nn.LeakyReLU(0.2), nn.Tanh()
        self.skip, self.drop, self.path = nn.Identity(), nn.Dropout(0.2), DropPath(0.2)
        self.shortcut = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
        self.shared = nn.Sequential(self.conv1, self.bn1)
        self.layers = nn.ModuleList([nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU()])
        self.missing = None

    def helper(self, x):
        return self.bn2(self.conv2(x))

    def editing(self, x):
        for _ in range(2):
            yield edit(x)
"""
VARIABLES = ("a", "b", "c")
NORMS = ["self.bn1({})", "self.bn2({})", "self.gn({})", "self.timm({})", "self.helper({})"]
NORMS += ["self.shortcut({})", "self.shared({})", "self.child({})"]
ACTIVATIONS = [f"self.{name}({{}})" for name in ("relu", "silu", "leaky", "tanh")]
ACTIVATIONS += ["self.relu_inplace({})", "self.silu_inplace({})", "F.relu({}, inplace=True)"]
ACTIVATIONS += ["F.silu({})", "F.leaky_relu({}, 0.3)", "torch.relu({})", "self.relu(input={})"]
PASSES = ["self.skip({})", "self.drop({})", "self.path({})", "F.dropout({}, 0.2, self.training)"]
OTHERS = ["self.conv1({})", "self.conv2({})", "({} * 0.5)", "edit({})", "{}.clone()"]
TESTS = ["self.training", "not self.training", "self.missing is not None", "a.sum() > 0"]
TESTS += ["self.bn2.num_batches_tracked > 1"]
# $ is one variable throughout, @ any variable, and ? any expression.
SIMPLE = [
    *["$ = ?", "$ = ?", "$ = @", "$ += ?", "$ *= 0.5", "$.add_(1)", "$[:, :1] = 0", "edit($)"],
    *["self.relu_inplace($)", "?", "taps.append($)", "taps.append(?)", "$, @ = ?, ?"],
    *["$ = fail($)", "$ = $ + self.bn1.running_mean[:, None, None].clone()"],
    *[
        "self.bn1.train(not self.bn1.training)",
        "self.bn2.eps *= 2",
        "$ = ? if self.training else ?",
    ],
]
COMPOUND = [
    *["if !:\n#", "if !:\n#\nelse:\n#", "if !:\n    return ? + sum(taps)"],
    *["for _ in range(2):\n#", "for _ in range(2):\n#\n    if !:\n        break\n#"],
    *["for _ in range(2):\n#\n    if !:\n        continue\n#", "for _ in self.editing($):\n#"],
    "for layer in self.layers:\n    $ = layer($)",
    "for _, layer in enumerate(self.layers):\n    $ = layer($)\n    taps.append($)",
    *["with torch.no_grad():\n#", "with contextlib.nullcontext():\n#"],
    *["try:\n#\n    fail(@)\n#\nexcept KeyError:\n#", "try:\n#\nfinally:\n#"],
    "def inner(d):\n    d = self.bn1(d)\n    return self.silu(d)\n$ = inner(@)",
    *["late = lambda: $ * 2\n$ = ?\ntaps.append(late())", "taps += [? for _ in range(2)]"],
]


class Writer(random.Random):
    def expression(self, depth=2):
        if depth == 0 or self.random() < 0.2:
            return self.choice(VARIABLES)
        if self.random() < 0.25:
            return f"({self.expression(depth - 1)} + {self.expression(depth - 1)})"
        layers = self.choice([NORMS, NORMS, ACTIVATIONS, PASSES, OTHERS])
        return self.choice(layers).format(self.expression(depth - 1))

    def chain(self, depth):
        """Norm, residual and activation as statements, with anything in between."""
        v, other = self.sample(VARIABLES, 2)
        result = self.choice([v, v, other])
        additions = [f"{v} += ?", f"{v} = {v} + ?", f"{v} = ? + {v}", f"{v} += {other}"]
        between = [
            f"{v} = " + self.choice(PASSES).format(v),
            self.fill(self.choice(additions), depth),
            self.statement(depth),
        ]
        return "\n".join(
            [
                f"{v} = " + self.choice(NORMS).format(self.expression(1)),
                *(line for line in self.sample(between, 3) if self.random() < 0.4),
                f"{result} = " + self.choice(ACTIVATIONS).format(v),
            ]
        )

    def statement(self, depth):
        kinds = COMPOUND if depth and self.random() < 0.5 else SIMPLE
        return self.fill(self.choice(kinds), depth)

    def fill(self, template, depth):
        variable = self.choice(VARIABLES)
        parts = {
            "$": lambda: variable,
            "@": lambda: self.choice(VARIABLES),
            "?": self.expression,
            "!": lambda: self.choice(TESTS),
            "#": lambda: self.block(depth - 1, self.randint(1, 2)),
        }
        return "".join(parts[letter]() if letter in parts else letter for letter in template)

    def block(self, depth, length):
        parts = [self.choice([self.chain, self.statement])(depth) for _ in range(length)]
        return _indent("\n".join(parts))

    def module(self, name, length):
        start = "    a, b, c, taps = x, self.conv1(x), self.conv2(x), []"
        result = self.choice([self.expression(), "a + b + c"])
        end = f"    return {result} + sum(taps) if taps else {result}"
        forward = "\n".join(["def forward(self, x):", start, self.block(2, length), end])
        return f"class {name}(Base):\n{_indent(forward)}\n"


class ConsumingWriter(Writer):
    """Each chain's output goes on to a layer that saves it, perhaps after an edit."""

    def chain(self, depth):
        v, result = self.sample(VARIABLES, 2)
        norm, activation = self.choice(NORMS[:4]), self.choice(ACTIVATIONS[:3])
        residual = self.choice(["", "", f" + self.conv2({result})"])
        edits = [f"{v}.data.mul_(0.5)", f"edit({v})", self.statement(depth), super().chain(depth)]
        consumers = ["self.conv1({0})", "self.conv2({0}) * {0}", "{0}.mT.sin()", "self.helper({0})"]
        return "\n".join(
            [
                f"{v} = " + activation.format(norm.format(f"self.conv1({result})") + residual),
                *(edit for edit in edits if self.random() < 0.15),
                f"{result} = " + self.choice(consumers).format(v),
                f"taps.append({result}.clone())",
            ]
        )


def program(seed, kind=Writer):
    """The text of a file whose `make()` builds a model for inputs of shape (N, 4, H, W)."""
    writer = kind(seed)
    classes = writer.module("Inner", 1), writer.module("Outer", writer.randint(2, 4))
    return "\n\n".join([HEADER, *classes, "def make():\n    return Outer(Inner())\n"])


def _indent(text):
    return "\n".join(f"    {line}" for line in text.splitlines())
