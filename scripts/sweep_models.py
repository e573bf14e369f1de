"""Count the chains that `fuse` reaches in popular architectures, and check that no output changes.

    python -m scripts.sweep_models [library or model name ...]

Needs torchvision, timm, transformers and diffusers. Models are built from their configurations,
with random weights: nothing is downloaded.
"""

import collections
import sys
from typing import Any

import torch
from torch import nn

from dyrelu_cuda import fuse, summary
from dyrelu_cuda.tools.sandbox import run_example, sandbox, tensors_in

TORCHVISION = """
    resnet18 resnet50 resnext50_32x4d wide_resnet50_2 mobilenet_v2 mobilenet_v3_small
    mobilenet_v3_large efficientnet_b0 efficientnet_v2_s densenet121 googlenet inception_v3
    mnasnet1_0 regnet_x_400mf regnet_y_400mf shufflenet_v2_x1_0 vgg11_bn r3d_18 r2plus1d_18 s3d
    fcn_resnet50 deeplabv3_mobilenet_v3_large lraspp_mobilenet_v3_large
    ssdlite320_mobilenet_v3_large
"""
TIMM = """
    resnet18 resnet50d seresnet50 ecaresnet26t resnest14d res2net50_26w_4s resnetv2_50
    resnetv2_50d_gn efficientnet_b0 tf_efficientnetv2_b0 mixnet_s mobilenetv3_large_100
    mobilenetv4_conv_small ghostnet_100 rexnet_100 regnety_002 regnetz_005 cspdarknet53 cspresnet50
    darknet53 densenet121 dla34 dpn68 hrnet_w18_small ese_vovnet19b_dw xception41 inception_v4
    repvgg_a0 mobileone_s0 gernet_s hgnetv2_b0 mobilevit_xxs mobilevitv2_050 selecsls42b
"""
TRANSFORMERS = """
    ResNet RegNet MobileNetV1 MobileNetV2 MobileViT MobileViTV2 EfficientNet Bit TextNet
"""
DIFFUSERS = "AutoencoderKL VQModel UNet2DModel UNet2DConditionModel"
# Where the example is not two images of 64 by 64.
SHAPES = {
    "inception_v3": (2, 3, 96, 96),
    "inception_v4": (2, 3, 96, 96),
    "r3d_18": (2, 3, 4, 32, 32),
    "r2plus1d_18": (2, 3, 4, 32, 32),
    "s3d": (1, 3, 16, 224, 224),
}
TOLERANCE = 1e-4  # relative L2 error of float32 outputs


def torchvision_model(name: str) -> nn.Module:
    from torchvision.models import get_model

    if name in ("googlenet", "inception_v3"):
        return get_model(name, init_weights=False)
    has_backbone = name.startswith(("fcn", "deeplab", "lraspp", "ssd"))
    model = get_model(name, **({"weights_backbone": None} if has_backbone else {}))
    # Without the selection of boxes, which rounding can change.
    return nn.Sequential(model.backbone) if name.startswith("ssd") else model


def timm_model(name: str) -> nn.Module:
    import timm

    return timm.create_model(name)


def transformers_model(name: str) -> nn.Module:
    import transformers

    small = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}
    config = getattr(transformers, f"{name}Config")(**(small if name == "EfficientNet" else {}))
    return getattr(transformers, f"{name}Model")(config)


def diffusers_model(name: str) -> nn.Module:
    import diffusers

    options: dict[str, Any] = {"block_out_channels": (32, 32, 64, 64), "layers_per_block": 2}
    if name in ("AutoencoderKL", "VQModel"):
        options["down_block_types"] = ("DownEncoderBlock2D",) * 4
        options["up_block_types"] = ("UpDecoderBlock2D",) * 4
    elif name == "UNet2DConditionModel":
        options |= {"in_channels": 3, "cross_attention_dim": 32}
    return getattr(diffusers, name)(**options)


LIBRARIES = {
    "torchvision": (TORCHVISION, torchvision_model),
    "timm": (TIMM, timm_model),
    "transformers": (TRANSFORMERS, transformers_model),
    "diffusers": (DIFFUSERS, diffusers_model),
}
MODELS = [
    (library, name, make) for library, (names, make) in LIBRARIES.items() for name in names.split()
]


def example(name: str) -> tuple[Any, ...]:
    x = torch.randn(SHAPES.get(name, (2, 3, 64, 64)))
    others = {
        "UNet2DModel": (5,),
        "UNet2DConditionModel": (5, torch.randn(2, 4, 32)),
    }
    return x, *others.get(name, ())


def randomise_norms(model: nn.Module) -> None:
    """New norms are the identity, or zero at the end of a block; either would hide a fault."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d | nn.BatchNorm3d | nn.GroupNorm) and module.affine:
            nn.init.uniform_(module.weight, 0.5, 1.0)
            nn.init.normal_(module.bias, std=0.2)


def outputs(model: nn.Module, arguments: tuple[Any, ...]) -> torch.Tensor:
    with sandbox(model, arguments), torch.no_grad():
        return torch.cat([y.flatten() for y in tensors_in(run_example(model, arguments))])


def main(wanted: list[str]) -> int:
    counts: collections.Counter[str] = collections.Counter()
    for library, name, make in MODELS:
        if wanted and library not in wanted and name not in wanted:
            continue
        torch.manual_seed(0)
        model, arguments = make(name).eval(), example(name)
        randomise_norms(model)
        expected = outputs(model, arguments).double()
        # Counted on the stock model, so that a chain cannot drop out of the total.
        total = len(summary(model, arguments).chains)
        chains = summary(fuse(model), arguments).chains
        fused = sum(chain.fused for chain in chains)
        error = float((outputs(model, arguments) - expected).norm() / expected.norm())
        print(f"{library} {name}: {fused} of {total} fused, relative error {error:.0e}")
        reasons = collections.Counter(chain.reason for chain in chains if not chain.fused)
        for reason, count in reasons.items():
            print(f"    {count} left: {reason}")
        wrong = not error <= TOLERANCE or len(chains) != total
        counts.update(models=1, fused=fused, total=total, wrong=wrong)
    share = counts["fused"] / counts["total"]
    print(
        f"{counts['models']} models: {counts['fused']} of {counts['total']} chains fused "
        f"({share:.1%}); {counts['wrong']} with another output or number of chains"
    )
    return int(counts["wrong"] > 0 or share < 0.95)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
