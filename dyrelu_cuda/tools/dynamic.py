"""Give each activation of a model the dynamic form that starts as that very activation."""

from collections.abc import Callable
from typing import Any

from torch import nn

from .._ops import checks as check
from .._runtime.internals import qualified_name
from .._runtime.patches import is_patched
from ..modules import DyReLUA, DyReLUB, DyReLUC, HardSwish, Mish, Swish
from .fusion import Model, check_model, logger
from .replacement import find_slots, replace

_VARIANTS: dict[str, Callable[..., nn.Module]] = {"A": DyReLUA, "B": DyReLUB, "C": DyReLUC}
# By name, since timm and transformers are not our dependencies.
_BASES = {
    qualified_name(kind) if isinstance(kind, type) else kind: base
    for base, kinds in {
        "relu": [nn.ReLU, nn.LeakyReLU],
        "relu6": [nn.ReLU6],
        "swish": [
            *(nn.SiLU, Swish),
            *("timm.layers.activations.Swish", "transformers.activations.SiLUActivation"),
        ],
        "hardswish": [nn.Hardswish, HardSwish, "timm.layers.activations.HardSwish"],
        "mish": [nn.Mish, Mish, "timm.layers.activations.Mish"],
    }.items()
    for kind in kinds  # type: ignore[attr-defined]
}


def make_dynamic(
    model: Model,
    example_input: Any,
    *,
    variant: str = "B",
    where: Callable[[str, nn.Module], bool] | None = None,
    **options: Any,
) -> Model:
    """Make each ReLU, ReLU6, LeakyReLU, SiLU, Hardswish and Mish on a feature map dynamic.

    With `variant` "A" or "B" no output changes. `options` go to each `DyReLUA`, `B` or `C`. The
    rest is as in `replace_activations`, except that the example's size makes no difference.
    """
    check_model(model)
    kind = _VARIANTS[check.choice("variant", variant, *_VARIANTS)]
    if "base" in options:
        raise TypeError(
            "each layer's base is its old activation; to choose, use replace_activations"
        )
    kind(1, **options | {"device": "meta"})  # Bad options fail before the trial run.
    _, *inner = model.modules()
    old = tuple({known for module in inner if (known := _known_class(module))})
    if not old:
        raise ValueError(
            "the model holds no ReLU, ReLU6, LeakyReLU, SiLU, Hardswish or Mish module"
        )

    slots = []
    for slot in find_slots(model, old, where):
        if reason := _obstacle(slot.activation):
            logger.info("left %s%s: %s", slot.prefix, slot.names[0], reason)
        else:
            slots.append(slot)

    def new(activation: nn.Module, channels: int) -> nn.Module:
        return kind(channels, **_start_as(activation, options.get("k", 2)) | options)

    replace(model, example_input, slots, new, on_shrunk_maps=True)
    return model


def _known_class(module: nn.Module) -> Any:
    return next((kind for kind in type(module).__mro__ if qualified_name(kind) in _BASES), None)


def _obstacle(activation: nn.Module) -> str | None:
    """Why no dynamic form starts as this activation."""
    if is_patched(_known_class(activation)):
        return "its class is patched"
    if isinstance(activation, nn.ReLU6) and (activation.min_val, activation.max_val) != (0, 6):
        return "its bounds are not 0 and 6"
    if isinstance(activation, nn.LeakyReLU) and activation.negative_slope > 1:
        return "with a slope above 1 it is a minimum of lines"
    if isinstance(activation, Swish) and not (
        type(activation.beta) is float and activation.beta == 1
    ):
        return "its beta is not fixed at 1"
    return None


def _start_as(activation: nn.Module, k: int) -> dict[str, Any]:
    if isinstance(activation, nn.LeakyReLU):
        return {"init_slopes": (1.0, *[activation.negative_slope] * (k - 1))}
    return {"base": _BASES[qualified_name(_known_class(activation))]}
