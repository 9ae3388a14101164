"""Replaces a model's convolutions by `FusedConv2d`, which in a ResNet also applies the norms, ReLUs and shortcuts."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from mmdet.models.backbones.resnet import BasicBlock, Bottleneck, ResNet
from torch import Tensor, nn

from dsanet_mmdet.backends.convolution import FoldedNorm, FusedConv2d
from dsanet_mmdet.models.spa_resnet import GatedBasicBlock, GatedBottleneck, SPAResNet

# Exactly these types, since a subclass may call its layers in another order
FOLDABLE_TYPES = (ResNet, BasicBlock, Bottleneck, SPAResNet, GatedBasicBlock, GatedBottleneck)


class FusedBlock(nn.Module):
    """The forward pass of both of mmdet's residual blocks, with one call for each convolution."""

    @classmethod
    def from_block(cls, block: Any) -> Self:
        """Return a block that shares the layers of `block`, all of whose norms are `FoldedNorm`."""
        settings = {name: getattr(block, name) for name in ('stride', 'dilation', 'downsample', 'init_cfg')}
        with torch.device('meta'):
            fused = cls(block.conv1.in_channels, block.conv1.out_channels, **settings)
        for name, layer in block.named_children():
            fused.add_module(name, layer)
        fused.training = block.training
        return fused

    def forward(self, x: Tensor) -> Tensor:
        convs = _get_convolutions(self)
        if not all(conv.folded_norm for conv in convs):
            return super().forward(x)
        shortcut = x if self.downsample is None else self.downsample(x)  # type: ignore[operator]
        for conv in convs[:-1]:
            x = conv(x, applies_relu=True)
        return convs[-1](x, applies_relu=True, shortcut=shortcut)


class FusedBasicBlock(FusedBlock, BasicBlock):
    pass


class FusedBottleneck(FusedBlock, Bottleneck):
    pass


FUSED_BLOCK_TYPES: dict[type, type[FusedBlock]] = {BasicBlock: FusedBasicBlock, Bottleneck: FusedBottleneck}


def fuse_modules(model: nn.Module, is_supported: Callable[[nn.Conv2d], bool]) -> None:
    """Replace submodules of `model` in place. Convolutions that fail `is_supported` stay as they are."""
    for parent, conv_name, norm_name in list(_find_conv_norm_pairs(model)):
        conv, norm = getattr(parent, conv_name), getattr(parent, norm_name)
        if _is_plain_conv(conv) and is_supported(conv) and conv.bias is None and _is_plain_norm(norm):
            parent.add_module(conv_name, FusedConv2d.from_conv(conv, (parent, norm_name)))
            parent.add_module(norm_name, FoldedNorm.from_norm(norm))
    fused_convs: dict[nn.Module, FusedConv2d] = {}  # Some heads share a convolution between levels.
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.Conv2d) and _is_plain_conv(child) and is_supported(child):
                parent.add_module(name, fused_convs.setdefault(child, FusedConv2d.from_conv(child)))
            elif _is_fusable_block(child):
                parent.add_module(name, block := FUSED_BLOCK_TYPES[type(child)].from_block(child))
                for conv in _get_convolutions(block):
                    conv.norm_location = (block, conv.norm_location[1])


def _get_convolutions(block: nn.Module) -> list[Any]:
    return [getattr(block, name) for name in ('conv1', 'conv2', 'conv3') if hasattr(block, name)]


def _has_hooks(module: nn.Module) -> bool:
    """A replacement would lose them."""
    return bool(module._forward_pre_hooks or module._forward_hooks or module._backward_hooks)


def _is_plain_conv(conv: Any) -> bool:
    is_unmodified = type(conv) is nn.Conv2d and isinstance(conv.weight, nn.Parameter) and not _has_hooks(conv)
    return is_unmodified and conv.padding_mode == 'zeros' and not isinstance(conv.padding, str)


def _is_plain_norm(norm: nn.Module) -> bool:
    return type(norm) is nn.BatchNorm2d and norm.affine and norm.track_running_stats and not _has_hooks(norm)


def _is_fusable_block(block: Any) -> bool:
    if type(block) not in FUSED_BLOCK_TYPES or block.with_cp or getattr(block, 'with_plugins', False):
        return False
    return not _has_hooks(block) and all(getattr(conv, 'norm_location', None) for conv in _get_convolutions(block))


def _find_conv_norm_pairs(model: nn.Module) -> Iterator[tuple[nn.Module, str, str]]:
    """Yield each parent module, the name of one of its convolutions, and that of the norm that follows it."""
    for module in model.modules():
        if type(module) in FOLDABLE_TYPES:
            for index in (1, 2, 3):
                if hasattr(module, f'norm{index}_name'):
                    yield module, f'conv{index}', getattr(module, f'norm{index}_name')
            if (shortcut := getattr(module, 'downsample', None)) is not None:
                yield shortcut, str(len(shortcut) - 2), str(len(shortcut) - 1)
