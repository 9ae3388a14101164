"""Folds and casts the weights of many convolutions in a few kernel launches."""

from collections.abc import Sequence

from mmdet.models.backbones.resnet import ResNet
from torch import Tensor, nn

from dsanet_mmdet.backends.convolution import (
    ConvParameters,
    FusedConv2d,
    convolve_directly,
    fold_parameters,
    get_compute_dtype,
    get_parameter_layout,
)


class WeightGroup:
    """The kernel of each of `convs`. As a context, it lets them share their folded parameters for one forward pass."""

    def __init__(self, convs: Sequence[FusedConv2d]) -> None:
        self.convs = convs
        self.parameters: dict[nn.Module, ConvParameters] | None = None
        for conv in convs:
            conv.kernel = self.convolve

    def __enter__(self) -> None:
        self.parameters = {}

    def __exit__(self, *exception: object) -> None:
        self.parameters = None

    def convolve(self, conv: FusedConv2d, x: Tensor, applies_relu: bool, shortcut: Tensor | None) -> Tensor:
        if self.parameters is None or conv.weight_cache is not None:
            return convolve_directly(conv, x, applies_relu, shortcut)
        if conv not in self.parameters:
            compatible = [other for other in self.convs if get_parameter_layout(other) == get_parameter_layout(conv)]
            self.parameters.update(zip(compatible, fold_parameters(compatible, get_compute_dtype(x)), strict=True))
        return convolve_directly(conv, x, applies_relu, shortcut, self.parameters[conv])


def create_weight_groups(part: nn.Module) -> list[WeightGroup]:
    """Return one group for `part`. A ResNet gets one for each stage, so that DDP can send its gradients early."""
    if any(getattr(module, 'with_cp', False) for module in part.modules()):  # It would recompute outside the context.
        return []
    stages = part.children() if isinstance(part, ResNet) else [part]
    convs_by_stage = ([module for module in stage.modules() if isinstance(module, FusedConv2d)] for stage in stages)
    return [WeightGroup(convs) for convs in convs_by_stage if len(convs) > 1]
