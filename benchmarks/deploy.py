"""The latency of a network on each route to deployment, on the CPU."""

import tempfile
import time
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from statistics import mean
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.cells import SUITES, Cell
from benchmarks.measure import LAYER_TOLERANCE, random_input
from benchmarks.networks import build_network
from benchmarks.results import Row

Predictor = Callable[[Tensor], Any]
ENTRANTS = ("ours", "stock", "plain")
CALLS_PER_TURN = 20
REST_SECONDS = 0.2  # A runtime's threads spin for a while, on the cores that the next one needs.


def open_onnx(path: Path) -> Predictor:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options)
    return lambda x: session.run(None, {"x": x.numpy()})[0]


def through_onnx(model: nn.Module, x: Tensor, folder: Path) -> Predictor:
    sizes = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    example = torch.cat([x, x])  # A batch of 1 would stay fixed.
    path = folder / "float.onnx"
    torch.onnx.export(
        model, (example,), path, input_names=["x"], dynamic_shapes=(sizes,), verbose=False
    )
    return open_onnx(path)


def through_int8(_: nn.Module, x: Tensor, folder: Path, only: list[str] | None = None) -> Predictor:
    """Quantises the file that `through_onnx` has left."""
    from onnxruntime.quantization import QuantType, quantize_static

    batches = iter([{"x": x.numpy()}])
    reader = SimpleNamespace(get_next=lambda: next(batches, None))
    source, path = folder / "float.onnx", folder / "int8.onnx"
    quantize_static(
        source, path, reader, activation_type=QuantType.QUInt8, op_types_to_quantize=only
    )
    return open_onnx(path)


def through_aotinductor(model: nn.Module, x: Tensor, folder: Path) -> Predictor:
    program = torch.export.export(model, (x,))
    package = torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "a.pt2"))
    return torch._inductor.aoti_load_package(package)


ROUTES: dict[str, Callable[[nn.Module, Tensor, Path], Predictor]] = {
    "eager": lambda model, *_: model,
    "onnxruntime": through_onnx,
    "onnxruntime, int8": through_int8,
    "onnxruntime, int8 linear layers": partial(through_int8, only=["Gemm"]),
    "AOTInductor": through_aotinductor,
}


def calibrated(model: nn.Module, x: Tensor) -> nn.Module:
    """With a new norm's statistics the activations would fade to slow subnormal numbers."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    model(torch.cat([x, x.flip(2), -x]))
    return model.eval()


def latencies(predictors: dict[str, Predictor], x: Tensor, rounds: int) -> dict[str, float]:
    turns: dict[str, list[float]] = {name: [] for name in predictors}
    for _ in range(rounds):
        for name, predict in predictors.items():
            time.sleep(REST_SECONDS)
            for _ in range(3):
                predict(x)
            start = time.perf_counter()
            for _ in range(CALLS_PER_TURN):
                predict(x)
            turns[name].append((time.perf_counter() - start) / CALLS_PER_TURN)
    return {name: mean(own) for name, own in turns.items()}


@torch.no_grad()
def measure_deployment(cell: Cell, names: Collection[str], rounds: int) -> list[Row]:
    """One row for each route."""
    x, rows = random_input(cell, torch.device("cpu")).float(), []
    models = {name: calibrated(build_network(cell, name), x) for name in ENTRANTS if name in names}
    with tempfile.TemporaryDirectory() as scratch:
        for route in SUITES[cell.suite].modes:
            given = x.contiguous() if "onnx" in route else x
            predictors = {}
            for name, model in models.items():
                Path(scratch, name).mkdir(exist_ok=True)
                predictors[name] = ROUTES[route](model, given, Path(scratch, name))
                expected = model(x)
                error = (
                    torch.as_tensor(predictors[name](given)) - expected
                ).norm() / expected.norm()
                if "int8" not in route and not error <= LAYER_TOLERANCE:
                    raise RuntimeError(f"{name} is off by {error:.2g} (relative) in {route}")
            rows.append(Row(cell, route, x.nbytes, latencies(predictors, given, rounds), {}))
    return rows
