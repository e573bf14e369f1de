"""DY-ReLU-A, B and C (Chen et al. 2020, arXiv 2003.10027)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _defaults as default
from .. import functional, reference
from .._ops import checks as check
from .._ops import dyrelu, max_affine
from .._runtime.internals import (
    attribute,
    children,
    has_hooks,
    is_subclass,
    own_parameters,
    weight_and_bias,
)
from .._runtime.patches import is_patched


class _DyReLU(nn.Module):
    """The options are plain attributes. `_op` is derived from them, and is not stored."""

    _per_channel: bool
    _op: dyrelu.DyReLU
    _option_names: tuple[str, ...] = (
        "gate",
        "init_slopes",
        "init_intercepts",
        "lambda_a",
        "lambda_b",
        "base",
    )

    def __init__(
        self,
        channels: int,
        *,
        k: int = len(default.INIT_SLOPES),
        reduction: int = 8,
        hidden: int | None = None,
        base: str = default.BASE,
        gate: str = default.GATE,
        init_slopes: Sequence[float] | None = None,
        init_intercepts: Sequence[float] | None = None,
        lambda_a: float = default.LAMBDA_A,
        lambda_b: float = default.LAMBDA_B,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.channels = check.count("channels", channels)
        self.k = check.count("k", k)
        max_affine.functor_for(k, base)
        check.count("reduction", reduction)
        self.hidden = check.count(
            "hidden", max(channels // reduction, 4) if hidden is None else hidden
        )
        self._set_options(
            base=base,
            gate=gate,
            init_slopes=_initial("init_slopes", init_slopes, default.INIT_SLOPES, k),
            init_intercepts=_initial(
                "init_intercepts", init_intercepts, default.INIT_INTERCEPTS, k
            ),
            lambda_a=lambda_a,
            lambda_b=lambda_b,
        )
        terms = 2 * k * (channels if self._per_channel else 1)
        self.fc1 = nn.Linear(channels, self.hidden, device=device, dtype=dtype)
        self.fc2 = _zero_linear(self.hidden, terms, like=self.fc1.weight)

    def reset_parameters(self) -> None:
        for layer in self._layers():
            layer.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        if self.has_plain_layers():
            return functional._run_dyrelu(x, *self._bind())
        # Pruning, adapters and the like act only when the layers are called.
        return functional.max_affine(x, *self._terms(x), base=self._op.base)

    def coefficients(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The slopes and the intercepts for this input, each `(N, C or 1, K)`."""
        return self._terms(x)[:2]

    def _terms(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        check.feature_map(x)
        check.channels(x, self.channels)
        fc1, fc2, *score = (_in_own_dtype(layer) for layer in self._layers())
        lines, attention = reference.dyrelu_terms(
            reference.widen(x), fc1, fc2, score[0] if score else None, **self._op.line_options()
        )
        slopes, intercepts = (torch.stack([c.flatten(1) for c in table], 2) for table in lines)
        return slopes, intercepts, attention

    def has_plain_layers(self) -> bool:
        """Whether the weights alone say what the linear layers compute."""
        for layer in self._layers():
            if type(layer).forward is not nn.Linear.forward or has_hooks(layer):
                return False
            if is_subclass(attribute(layer, "weight")):  # Such as a quantised one.
                return False
        return not is_patched(nn.Linear)

    def _bind(self) -> tuple[dyrelu.DyReLU, tuple[Any, ...]]:
        layers = self._layers()
        attention = attribute(layers[2], "weight") if len(layers) == 3 else None
        return self._op, weight_and_bias(layers[0]) + weight_and_bias(layers[1]) + (attention,)

    def _layers(self) -> tuple[Any, ...]:
        layers = children(self)
        return layers["fc1"], layers["fc2"]

    def _set_options(self, **changes: Any) -> None:
        options = {name: vars(self)[name] for name in self._option_names if name in vars(self)}
        op = dyrelu.DyReLU(**options | changes)
        vars(self).update({name: getattr(op, name) for name in changes}, _op=op)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._option_names:
            self._set_options(**{name: value})
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_op"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"base": default.BASE} | state)  # Formats 1 and 2 have no base.
        self._set_options()

    def extra_repr(self) -> str:
        names = ("k", "hidden", *self._option_names)
        return ", ".join([str(self.channels), *(f"{n}={getattr(self, n)!r}" for n in names)])


class DyReLUA(_DyReLU):
    """A maximum of `k` lines that each sample chooses for all its channels. It starts as `base`."""

    _per_channel = False


class DyReLUB(_DyReLU):
    """A maximum of `k` lines that each sample chooses for each channel. It starts as `base`."""

    _per_channel = True


class DyReLUC(_DyReLU):
    """`DyReLUB`, scaled by an attention over positions. It starts as `base(x) / divisor`."""

    _per_channel = True
    _option_names = (*_DyReLU._option_names, "temperature", "divisor")

    def __init__(
        self,
        channels: int,
        *,
        temperature: float = default.TEMPERATURE,
        divisor: float = default.DIVISOR,
        **options: Any,
    ) -> None:
        super().__init__(channels, **options)
        self._set_options(temperature=temperature, divisor=divisor)
        self.attention = _zero_linear(channels, 1, like=self.fc1.weight, bias=False)

    def _layers(self) -> tuple[Any, ...]:
        return *super()._layers(), children(self)["attention"]


def _zero_linear(inputs: int, outputs: int, like: Tensor, bias: bool = True) -> nn.Linear:
    layer = nn.utils.skip_init(
        nn.Linear, inputs, outputs, bias, device=like.device, dtype=like.dtype
    )
    _reset_to_zero(layer)
    layer.reset_parameters()
    return layer


def _reset_to_zero(layer: nn.Linear) -> None:
    """Has the layer return to zero on any reset, as after being built on the meta device.

    It stays exactly an `nn.Linear`: quantisers and operation counters skip subclasses.
    """
    vars(layer)["reset_parameters"] = _ResetToZero(own_parameters(layer))


class _ResetToZero:
    def __init__(self, parameters: dict[str, Any]) -> None:
        self.parameters = parameters  # Not the layer, with which this would form a cycle.

    def __call__(self) -> None:
        for parameter in self.parameters.values():
            if parameter is not None:
                nn.init.zeros_(parameter)


class _ZeroLinear(nn.Linear):
    """What the pickles of formats 1 and 2 call such a layer."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__class__ = nn.Linear  # type: ignore[assignment]
        _reset_to_zero(self)


def _initial(
    name: str, values: Sequence[float] | None, usual: tuple[float, ...], k: int
) -> Sequence[float]:
    if values is None:
        return (usual + (0.0,) * k)[:k]
    if len(values) != k:
        raise ValueError(f"{name} must have k={k} values, got {len(values)}")
    return [value.item() if isinstance(value, Tensor) else value for value in values]


def _in_own_dtype(layer: nn.Module) -> reference.Function:
    dtype = next((p.dtype for p in layer.parameters()), torch.float32)
    return lambda v: layer(v.to(dtype)).to(v.dtype)
