"""DY-ReLU-A, B and C (Chen et al. 2020, arXiv 2003.10027)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _calls, functional, reference
from .. import _checks as check
from .hooks import has_hooks


class _DyReLU(nn.Module):
    _per_channel: bool

    def __init__(
        self,
        channels: int,
        *,
        k: int = 2,
        reduction: int = 8,
        hidden: int | None = None,
        gate: str = "sigmoid",
        init_slopes: Sequence[float] | None = None,
        init_intercepts: Sequence[float] | None = None,
        lambda_a: float = 1.0,
        lambda_b: float = 0.5,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.channels = check.count("channels", channels)
        self.k = check.count("k", k)
        check.pieces(k)
        check.count("reduction", reduction)
        check.gate(gate)
        self.hidden = check.count(
            "hidden", max(channels // reduction, 4) if hidden is None else hidden
        )
        self.gate = gate
        self.init_slopes = _initial("init_slopes", init_slopes, [1.0] + [0.0] * (k - 1))
        self.init_intercepts = _initial("init_intercepts", init_intercepts, [0.0] * k)
        self.lambda_a = check.number("lambda_a", lambda_a)
        self.lambda_b = check.number("lambda_b", lambda_b)
        terms = 2 * k * (channels if self._per_channel else 1)
        self.fc1 = nn.Linear(channels, self.hidden, device=device, dtype=dtype)
        self.fc2 = _ZeroLinear(self.hidden, terms, device=device, dtype=dtype)

    def reset_parameters(self) -> None:
        for layer in self._layers():
            layer.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        if self.has_plain_layers():
            return functional.dyrelu(x, *self._weights(), **self._options())
        # Pruning, adapters and the like act only when the layers are called.
        check.feature_map(x)
        check.channels(x, self.channels)
        fc1, fc2, *score = (_in_own_dtype(layer) for layer in self._layers())
        terms = reference.dyrelu_terms(
            reference.widen(x), fc1, fc2, score[0] if score else None, **self._options()
        )
        return functional.max_affine(x, *terms)

    def has_plain_layers(self) -> bool:
        """Whether the weights alone say what the linear layers compute."""
        for layer in self._layers():
            if type(layer).forward is not nn.Linear.forward or has_hooks(layer):
                return False
        return True

    def _call(self) -> _calls.Call:
        return _calls.dyrelu(self._weights(), **self._options())

    def _layers(self) -> tuple[Any, ...]:
        layers = self._modules  # As attributes, they would each cost a failed look-up first.
        return layers["fc1"], layers["fc2"]

    def _weights(self) -> tuple[Tensor, ...]:
        fc1, fc2, *score = self._layers()
        weights = (fc1.weight, fc1.bias, fc2.weight, fc2.bias)
        return (*weights, score[0].weight) if score else weights

    def _options(self) -> dict[str, Any]:
        return {
            "gate": self.gate,
            "init_slopes": self.init_slopes,
            "init_intercepts": self.init_intercepts,
            "lambda_a": self.lambda_a,
            "lambda_b": self.lambda_b,
        }

    def extra_repr(self) -> str:
        options = {"k": self.k, "hidden": self.hidden, **self._options()}
        return ", ".join([str(self.channels), *(f"{k}={v!r}" for k, v in options.items())])


class DyReLUA(_DyReLU):
    """A maximum of `k` lines that each sample chooses for all its channels. It starts as ReLU."""

    _per_channel = False


class DyReLUB(_DyReLU):
    """A maximum of `k` lines that each sample chooses for each channel. It starts as ReLU."""

    _per_channel = True


class DyReLUC(_DyReLU):
    """`DyReLUB`, scaled by an attention over positions. It starts as `relu(x) / divisor`."""

    _per_channel = True

    def __init__(
        self,
        channels: int,
        *,
        temperature: float = reference.TEMPERATURE,
        divisor: float = reference.DIVISOR,
        **options: Any,
    ) -> None:
        super().__init__(channels, **options)
        self.temperature = check.positive("temperature", temperature)
        self.divisor = check.positive("divisor", divisor)
        like = self.fc1.weight
        self.attention = _ZeroLinear(channels, 1, bias=False, device=like.device, dtype=like.dtype)

    def _layers(self) -> tuple[Any, ...]:
        return *super()._layers(), self._modules["attention"]

    def _options(self) -> dict[str, Any]:
        return {**super()._options(), "temperature": self.temperature, "divisor": self.divisor}


class _ZeroLinear(nn.Linear):
    """Returns to zero on any reset, so a model built on the meta device also starts as ReLU."""

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.zeros_(parameter)


def _initial(name: str, values: Sequence[float] | None, default: list[float]) -> tuple[float, ...]:
    if values is None:
        return tuple(default)
    if len(values) != len(default):
        raise ValueError(f"{name} must have k={len(default)} values, got {len(values)}")
    return tuple(check.number(name, v.item() if isinstance(v, Tensor) else v) for v in values)


def _in_own_dtype(layer: nn.Module) -> reference.Function:
    dtype = next((p.dtype for p in layer.parameters()), torch.float32)
    return lambda v: layer(v.to(dtype)).to(v.dtype)
