"""Runs one cell of a layer: checks ours against plain PyTorch, then measures memory and time."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks import timing
from benchmarks.cells import HOST_SUITES, SUITES, Cell
from benchmarks.contenders import Contender, build_contenders
from benchmarks.results import Row

# Relative L2 errors. They tell one function from another; the tests hold the tight bounds.
LAYER_TOLERANCE = 0.02
MODEL_TOLERANCE = 0.1  # Many layers amplify rounding, and move elements across kinks.


@dataclass
class Trial:
    """One contender on one input."""

    contender: Contender
    x: Tensor
    autocast: bool = False

    def __post_init__(self) -> None:
        self.parameters = list(self.module.parameters())
        self.leaves = [leaf for leaf in (self.x, *self.parameters) if leaf.requires_grad]

    @property
    def module(self) -> nn.Module:
        return self.contender if isinstance(self.contender, nn.Module) else nn.Identity()

    def forward(self) -> Tensor:
        if not self.autocast:
            return self.contender(self.x)
        with torch.autocast(self.x.device.type, self.x.dtype, cache_enabled=False):
            return self.contender(self.x)

    def forward_backward(self, grad: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(self.forward(), self.leaves, grad)

    def forward_counting_kept_bytes(self) -> tuple[Tensor, int]:
        """The output, and the bytes of storage saved for backward, parameters aside."""
        sizes = {}

        def pack(tensor: Tensor) -> Tensor:
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            y = self.forward()
        for parameter in self.parameters:
            sizes.pop(parameter.untyped_storage().data_ptr(), None)
        return y, sum(sizes.values())


def measure(
    cell: Cell,
    device: torch.device,
    names: Collection[str],
    budget: float,
    rounds: int,
    graphs: bool,
) -> list[Row]:
    """One row for each mode of the cell's suite, with the contenders in `names`."""
    torch.compiler.reset()  # Forget earlier shapes; Inductor's disk cache stays.
    torch.manual_seed(0)
    modes = SUITES[cell.suite].modes
    needs_grad = "forward" in modes or "training" in modes
    x = random_input(cell, device).requires_grad_(needs_grad)
    autocast = cell.suite == "compiled" and x.dtype != torch.float32
    trials = {name: Trial(each, x, autocast) for name, each in build_contenders(cell).items()}
    for trial in trials.values():
        trial.module.to(device).train(needs_grad)
        if cell.suite == "compiled" and cell.layout == "channels_last":
            trial.module.to(memory_format=torch.channels_last)

    with torch.set_grad_enabled(needs_grad):
        tolerance = MODEL_TOLERANCE if cell.suite == "host" else LAYER_TOLERANCE
        for name in ("ours", "kernel"):
            if name in names and name in trials:
                # TF32 convolutions, torch's default, would round more than the layer under test.
                with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                    check_agreement(trials[name], trials["eager"], tolerance)
        trials = {name: trial for name, trial in trials.items() if name in names}
        grad, kept_bytes = warm_up(trials)

    rows = []
    for mode in modes if trials else []:
        steps: dict[str, timing.Step] = {
            name: partial(trial.forward_backward, grad) if mode == "training" else trial.forward
            for name, trial in trials.items()
        }
        if "copy" in names and cell.suite not in ("compiled", *HOST_SUITES):
            steps["copy"] = partial(torch.zeros_like(x).copy_, x.detach())
        grad_mode = torch.set_grad_enabled(mode != "inference")
        with grad_mode, torch.compiler.set_stance("fail_on_recompile"):
            samplers = {
                name: timing.host_sampler(step, device)
                if device.type == "cpu" or cell.suite in HOST_SUITES
                else timing.cuda_sampler(step, device, graphs)
                for name, step in steps.items()
            }
            seconds = timing.interleaved_medians(samplers, budget, rounds)
        rows.append(Row(cell, mode, x.nbytes, seconds, kept_bytes if mode == "training" else {}))
    return rows


def random_input(cell: Cell, device: torch.device) -> Tensor:
    batch, channels, *space = cell.shape
    if cell.layout == "channels_last":
        x = torch.randn(batch, *space, channels, device=device).movedim(-1, 1)
    else:
        x = torch.randn(cell.shape, device=device)
    # Unequal means, so that DY-ReLU's coefficients differ from sample to sample.
    x += 0.5 * torch.randn(batch, channels, *[1] * len(space), device=device)
    return x.to(getattr(torch, cell.dtype))


def check_agreement(ours: Trial, plain: Trial, tolerance: float) -> None:
    """Compare the output and the first leaf's gradient with the plain form's in float32."""
    exact_x = plain.x.detach().float().requires_grad_(plain.x.requires_grad)
    # Half-precision convolutions would round far more than the layer under test does.
    trials = (
        Trial(ours.contender, exact_x) if ours.autocast else ours,
        Trial(plain.contender, exact_x),
    )
    outputs = []
    for trial in trials:
        torch.manual_seed(0)  # For dropout and stochastic depth.
        outputs.append(trial.forward())
    pairs = {"output": outputs}
    if torch.is_grad_enabled():
        grad = torch.randn_like(outputs[0])
        pairs["gradient"] = [
            torch.autograd.grad(y, trial.leaves[0], grad.to(y.dtype))[0]
            for y, trial in zip(outputs, trials, strict=True)
        ]
    for what, (actual, expected) in pairs.items():
        error = ((actual - expected).norm() / expected.norm()).item()
        if not error <= tolerance:
            raise RuntimeError(
                f"our {what} differs from the plain form's by {error:.2g} (relative)"
            )


def warm_up(trials: dict[str, Trial]) -> tuple[Tensor, dict[str, int]]:
    """Run each once, which compiles it. Returns an output gradient, and the bytes each keeps."""
    grad, kept_bytes = torch.empty(0), {}
    for name, trial in trials.items():
        y, kept_bytes[name] = trial.forward_counting_kept_bytes()
        if y.requires_grad:
            if grad.shape != y.shape:
                grad = torch.randn_like(trial.x if y.shape == trial.x.shape else y, dtype=y.dtype)
            torch.autograd.grad(y, trial.leaves, grad)
    return grad, kept_bytes
