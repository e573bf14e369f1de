"""The maximum of lines that another part of the model computes."""

from torch import Tensor, nn

from .. import functional


class MaxAffine(nn.Module):
    """`functional.max_affine` as a module, so that a norm can be fused with it."""

    def forward(
        self,
        x: Tensor,
        slopes: Tensor,
        intercepts: Tensor | None = None,
        attention: Tensor | None = None,
    ) -> Tensor:
        return functional.max_affine(x, slopes, intercepts, attention)
