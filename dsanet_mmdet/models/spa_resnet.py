"""mmdet's ResNet with a spatial pyramid gate on every residual branch."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from mmdet.models.backbones.resnet import BasicBlock, Bottleneck, ResNet
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dsanet_mmdet.layers.gates import get_gate_factory
from dsanet_mmdet.layers.padding import Extents


class GatedBlock:
    """A mixin whose forward pass gives the gate both the input and the branch of a residual block."""

    gate: nn.Module
    relu: nn.Module
    downsample: nn.Module | None
    with_cp: bool

    def get_branch_layers(self) -> list[nn.Module]:
        """Return the layers of the residual branch, in order."""
        raise NotImplementedError

    def forward(self, x: Tensor, extents: Extents | None = None) -> Tensor:
        if self.with_cp and x.requires_grad:
            return self.relu(checkpoint(self._add_residual, x, extents, use_reentrant=False))
        return self.relu(self._add_residual(x, extents))

    def _add_residual(self, x: Tensor, extents: Extents | None) -> Tensor:
        shortcut = x if self.downsample is None else self.downsample(x)
        return self.gate(x, _run_layers(self.get_branch_layers(), x), extents).add_(shortcut)


class GatedBasicBlock(GatedBlock, BasicBlock):
    def get_branch_layers(self) -> list[nn.Module]:
        return [self.conv1, self.norm1, self.relu, self.conv2, self.norm2]


class GatedBottleneck(GatedBlock, Bottleneck):
    def get_branch_layers(self) -> list[nn.Module]:
        return [
            *(self.conv1, self.norm1, self.relu, *self._get_plugins_after('conv1')),
            *(self.conv2, self.norm2, self.relu, *self._get_plugins_after('conv2')),
            *(self.conv3, self.norm3, *self._get_plugins_after('conv3')),
        ]

    def _get_plugins_after(self, conv: str) -> list[nn.Module]:
        return [getattr(self, name) for name in getattr(self, f'after_{conv}_plugin_names', ())]


@MODELS.register_module()
class SPAResNet(ResNet):
    """A ResNet with SPANet's gates. Given plain ResNet weights, it starts as exactly that ResNet.

    Args:
        depth: 18, 34, 50, 101 or 152.
        variant: The paper's 'A', 'B' or 'C', the 'journal' version's block, or 'SE', 'SE+' or 'SE++'.
        pool_sizes: The pyramid, if not the variant's own.
        *args, **kwargs: Those of mmdet's `ResNet`.
    """

    takes_extents = True

    def __init__(
        self, depth: int, *args: Any, variant: str = 'C', pool_sizes: Sequence[int] | None = None, **kwargs: Any
    ) -> None:
        self.make_gate = get_gate_factory(variant, **({'pool_sizes': pool_sizes} if pool_sizes else {}))
        super().__init__(depth, *args, **kwargs)

    def make_res_layer(self, block: type, **kwargs: Any) -> nn.Sequential:
        gated_block = GatedBasicBlock if block is BasicBlock else GatedBottleneck
        stage = super().make_res_layer(block=gated_block, **kwargs)
        in_channels, channels = kwargs['inplanes'], kwargs['planes'] * gated_block.expansion
        for index, gated in enumerate(stage):
            gated.gate = self.make_gate(channels if index else in_channels, channels)
        return stage

    def forward(self, x: Tensor, extents: Extents | None = None) -> tuple[Tensor, ...]:
        """Return the features of the stages in `out_indices`, for the images `x` (B, 3, H, W)."""
        x = self.maxpool(_run_layers(self.stem if self.deep_stem else [self.conv1, self.norm1, self.relu], x))
        stages = []
        for name in self.res_layers:
            for block in getattr(self, name):
                x = block(x, extents)
            stages.append(x)
        return tuple(stage for index, stage in enumerate(stages) if index in self.out_indices)

    def train(self, mode: bool = True) -> 'SPAResNet':
        super().train(mode)
        # `norm_eval` protects pretrained statistics. A gate's BN has none, so it must go on gathering them.
        for name in self.res_layers[max(self.frozen_stages, 0) :]:
            for block in getattr(self, name):
                block.gate.train(mode)
        return self


def _run_layers(layers: Sequence[nn.Module], x: Tensor) -> Tensor:
    return reduce(lambda x, layer: layer(x), layers, x)
