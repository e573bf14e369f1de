"""The table of ops. Each row is tested by the whole op suite."""

import torch
from torch import nn

import dyrelu_cuda as dy
from dyrelu_cuda import functional
from dyrelu_cuda._ops.activations import ACTIVATIONS
from dyrelu_cuda.modules.binding import module_of


class MaxAffine(nn.Module):
    """`max_affine`, or a `layer` that ends in it, with its arguments as parameters."""

    def __init__(self, shape, k=2, table=None, intercepts=True, attention=False, layer=None):
        super().__init__()
        self.layer = layer or dy.MaxAffine()
        table = [size if full else 1 for size, full in zip(shape, table or (1, 1), strict=False)]
        self.slopes = nn.Parameter(torch.randn(*table, k))
        self.intercepts = nn.Parameter(torch.randn(*table, k)) if intercepts else None
        self.attention = nn.Parameter(torch.randn(shape[0], 1, *shape[2:])) if attention else None

    def forward(self, x):
        return self.layer(x, self.slopes, self.intercepts, self.attention)


class SqueezeExcite(nn.Module):
    def __init__(self, channels, bias=True, **options):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(channels, 5, bias), nn.Linear(5, channels, bias)
        self.options = options

    def forward(self, x):
        weights = self.fc1.weight, self.fc1.bias, self.fc2.weight, self.fc2.bias
        return functional.squeeze_excite(x, *weights, **self.options)


class WithResidual(nn.Module):
    """The residual is made from x, so that x's gradient holds both."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, slopes=None, intercepts=None, attention=None):
        return self.layer(x, slopes, intercepts, attention, residual=x.flip(-1))


class SideBySide(nn.ModuleList):
    """Many ops in one graph, which compiles and exports much sooner than a graph for each."""

    def forward(self, x):
        return sum(module(x) for module in self)


def randomised(module):
    """A new DY-ReLU is a plain ReLU, and a new BatchNorm nearly nothing: neither tests much."""
    with torch.no_grad():
        for part in module.modules():
            if isinstance(part, nn.Linear):
                for parameter in part.parameters():
                    parameter.normal_(std=1.5 / part.in_features**0.5)
            elif isinstance(part, nn.modules.batchnorm._BatchNorm | nn.GroupNorm):
                for values in (part.weight, getattr(part, "running_var", None)):
                    values is None or values.uniform_(0.5, 2)
                for values in (part.bias, getattr(part, "running_mean", None)):
                    values is None or values.normal_()
            elif isinstance(getattr(part, "beta", None), torch.Tensor):
                part.beta.uniform_(0.5, 2)
    return module


def batch_norm(shape, **options):
    kind = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}[len(shape)]
    return kind(shape[1], **options)


def group_norm(shape, **options):
    channels = shape[1]
    groups = next((n for n in (4, 3, 2) if channels % n == 0 and channels > 2 * n), 1)
    return nn.GroupNorm(groups, channels, **options)


# Each row makes a module for an input shape.
DYRELU = {
    "dyrelu_a": lambda s: dy.DyReLUA(s[1]),
    "dyrelu_b": lambda s: dy.DyReLUB(s[1]),
    "dyrelu_c": lambda s: dy.DyReLUC(s[1], temperature=2.0, divisor=1.5),
    "dyrelu_b_hard_k3": lambda s: dy.DyReLUB(
        s[1], k=3, gate="hard", init_intercepts=(0.1, 0.0, -0.2), lambda_a=0.7, lambda_b=1.3
    ),
}
BASES = {"relu6": nn.ReLU6, "swish": nn.SiLU, "hardswish": nn.Hardswish, "mish": nn.Mish}
DYNAMIC_FORMS = {
    f"dynamic_{base}": lambda s, base=base: dy.DyReLUB(s[1], base=base) for base in BASES
}
MAX_AFFINE = {
    "max_affine": MaxAffine,
    "max_affine_attention": lambda s: MaxAffine(s, attention=True),
    "max_affine_shared_k5": lambda s: MaxAffine(s, 5, table=(0, 0), intercepts=False),
}
SQUEEZE_EXCITE = {
    "squeeze_excite": lambda s: SqueezeExcite(s[1], activation="silu"),
    "squeeze_excite_hard": lambda s: SqueezeExcite(s[1], bias=False, gate="hard"),
}
# Every module in the package's table as it comes, and then those that have options.
POINTWISE = {row.name: lambda s, row=row: module_of(row)() for row in ACTIVATIONS if row.module} | {
    "swish_fixed_beta": lambda s: dy.Swish(beta=-1.7),
    "swish_beta": lambda s: dy.Swish(learnable=True),
    "swish_channel_beta": lambda s: dy.Swish(learnable=True, channels=s[1]),
    "lisht_channel_beta": lambda s: dy.LiSHT(learnable=True, channels=s[1]),
    "loss_driven": lambda s: dy.LossDynamicReLU(0.5, exponential=True),
}
TORCH = {
    row.torch_module.__name__: lambda s, kind=row.torch_module: kind()
    for row in ACTIVATIONS
    if row.torch_module
}
FUSABLE = {
    name: make
    for name, make in (DYRELU | DYNAMIC_FORMS | POINTWISE | TORCH).items()
    if name != "dyrelu_c"
}
PREFIXES = {
    "bn": lambda s, act: dy.BatchNormAct(batch_norm(s), act),
    "frozen_bn": lambda s, act: PREFIXES["bn"](s, act).eval(),
    "gn": lambda s, act: dy.GroupNormAct(group_norm(s), act),
}
PREFIXES |= {
    f"residual_{name}": lambda s, act, make=make: WithResidual(make(s, act))
    for name, make in PREFIXES.items()
}


def chains(prefix, *activations):
    def make(shape, name):
        if name == "max_affine":
            return MaxAffine(shape, layer=PREFIXES[prefix](shape, dy.MaxAffine()))
        return PREFIXES[prefix](shape, FUSABLE[name](shape))

    return {f"{prefix}_{name}": lambda s, name=name: make(s, name) for name in activations}


CHAINS = (
    chains("bn", *FUSABLE, "max_affine")
    | chains("frozen_bn", "dyrelu_b", "swish_channel_beta", "max_affine")
    | chains("gn", "swish", "swish_beta", "dyrelu_b", "max_affine")
    | chains("residual_bn", "ReLU", "swish_channel_beta", "dyrelu_b", "max_affine")
    | chains("residual_frozen_bn", "ReLU", "swish", "dyrelu_a")
    | chains("residual_gn", "ReLU", "dyrelu_b", "dynamic_swish")
)
OPS = DYRELU | DYNAMIC_FORMS | MAX_AFFINE | SQUEEZE_EXCITE | POINTWISE | CHAINS
# Those, and the kernels that differ from one of them in the formula alone.
EVERY_KERNEL = (
    OPS
    | chains("residual_bn", *TORCH, *DYNAMIC_FORMS, "lisht", "hardsigmoid")
    | {
        f"dynamic_{base}_c": lambda s, base=base: dy.DyReLUC(s[1], base=base, temperature=2.0)
        for base in BASES
    }
)

# One op for each way through the loops.
SKELETONS = [
    "dyrelu_a",
    "dyrelu_b",
    "dyrelu_c",
    "max_affine_attention",
    "squeeze_excite",
    "swish",
    "swish_beta",
    "swish_channel_beta",
    "bn_dyrelu_b",
    "bn_swish",
    "gn_swish",
    "residual_bn_ReLU",
    "residual_gn_dyrelu_b",
]
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
LAYOUTS = ["planar", "channels_last"]


def make(name, shape, device="cpu", dtype=torch.float32):
    """The named op with random parameters, which are float32 beside a half input."""
    return randomised(EVERY_KERNEL[name](shape)).to(
        device, torch.promote_types(dtype, torch.float32)
    )


def laid_out(values, layout):
    """The same values in other memory."""
    match layout:
        case "planar":
            return values.contiguous()
        case "channels_last":
            return values.movedim(1, -1).contiguous().movedim(-1, 1)
        case "transposed":
            return values.transpose(0, -1).contiguous().transpose(0, -1)
        case "chunk":
            return torch.cat([values, values], 1).chunk(2, 1)[1]
        case "channels_last_chunk":
            return laid_out(torch.cat([values, values], 1), "channels_last").chunk(2, 1)[1]
        case "strided":
            return values.repeat_interleave(2, -1)[..., ::2]
        case "expanded":
            return values[:1].expand_as(values)
        case "misaligned" | "channels_last_misaligned":
            dense = laid_out(values, "planar" if layout == "misaligned" else "channels_last")
            storage = values.new_empty(values.numel() + 1)
            return storage.as_strided(dense.shape, dense.stride(), 1).copy_(values)
    raise ValueError(layout)


def random_input(shape, layout="planar", device="cpu", dtype=torch.float32):
    # An offset for each row, so that samples and channels pool to different values.
    offsets = torch.randn(*shape[:2], *[1] * (len(shape) - 2), dtype=torch.float64)
    values = 2 * torch.randn(shape, dtype=torch.float64) + offsets
    return laid_out(values.to(device, dtype), layout)
