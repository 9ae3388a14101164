"""SPANet's five base networks, as mmpretrain backbones for 32×32 images. Their gates have the paper's plain sigmoid.

Each takes a `variant`: 'base' (no gate), 'SE', 'SE+', 'SE++', 'A', 'B' or 'C'.
"""

from collections.abc import Callable, Iterable
from fractions import Fraction
from functools import partial

import torch
from mmengine.model import BaseModule
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from dsanet_mmdet.layers.gates import get_gate_factory

get_plain_gate_factory = partial(get_gate_factory, starts_as_identity=False)


def build_conv(in_channels: int, channels: int, kernel_size: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(in_channels, channels, kernel_size, stride, kernel_size // 2, groups=groups, bias=False)


def build_conv_bn(
    in_channels: int, channels: int, kernel_size: int, stride: int = 1, groups: int = 1
) -> list[nn.Module]:
    return [build_conv(in_channels, channels, kernel_size, stride, groups), nn.BatchNorm2d(channels)]


def build_bn_relu(channels: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]


class Block(nn.Module):
    """merge(gate(x, branch(entry(x))), shortcut). A projecting shortcut reads entry(x), and the identity reads x."""

    def __init__(
        self,
        branch: list[nn.Module],
        gate: nn.Module,
        merge: Callable[[Tensor, Tensor], Tensor] | None = None,
        projection: Iterable[nn.Module] = (),
        entry: Iterable[nn.Module] = (),
    ) -> None:
        super().__init__()
        self.entry, self.branch, self.projection = (nn.Sequential(*layers) for layers in (entry, branch, projection))
        self.gate, self.merge = gate, merge

    def forward(self, x: Tensor) -> Tensor:
        entered = self.entry(x)
        gated = self.gate(x, self.branch(entered))
        if self.merge is None:
            return gated
        return self.merge(gated, self.projection(entered) if len(self.projection) else x)


class SequentialBackbone(BaseModule):
    def __init__(self, layers: list[nn.Module], init_cfg: dict | None) -> None:
        super().__init__(init_cfg)
        self.layers = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> tuple[Tensor]:
        return (self.layers(x),)


@MODELS.register_module()
class SPAPreActResNet(SequentialBackbone):
    """Pre-activation ResNet-18, 50 or 101, without a final BN. B and C read a block's input before its BN."""

    def __init__(self, depth: int, variant: str = 'C', init_cfg: dict | None = None) -> None:
        stages = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}
        if depth not in stages:
            raise ValueError(f'depth must be 18, 50 or 101, got {depth}')
        make_gate, width = get_plain_gate_factory(variant), 64
        layers: list[nn.Module] = [build_conv(3, width, 3)]
        for stage, count in enumerate(stages[depth]):
            for index in range(count):
                inner, stride = 64 * 2**stage, 2 if stage and not index else 1
                if depth == 18:
                    out, branch = (
                        inner,
                        [build_conv(width, inner, 3, stride), *build_bn_relu(inner), build_conv(inner, inner, 3)],
                    )
                else:
                    out, branch = (
                        4 * inner,
                        [build_conv(width, inner, 1), *build_bn_relu(inner), build_conv(inner, inner, 3, stride)],
                    )
                    branch += [*build_bn_relu(inner), build_conv(inner, out, 1)]
                projection = [build_conv(width, out, 1, stride)] if width != out else []
                layers.append(Block(branch, make_gate(width, out), torch.add, projection, entry=build_bn_relu(width)))
                width = out
        super().__init__(layers, init_cfg)


@MODELS.register_module()
class SPAVGG16(SequentialBackbone):
    """VGG16 with BN, and a gate after each of its 13 conv units."""

    def __init__(self, variant: str = 'A', init_cfg: dict | None = None) -> None:
        if variant not in ('base', 'SE', 'A'):
            raise ValueError(f'VGG16 has no blocks whose input a gate could read. Use base, SE or A, not {variant!r}.')
        make_gate, width = get_plain_gate_factory(variant), 3
        layers: list[nn.Module] = []
        for out, count in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
            for _ in range(count):
                layers.append(Block([nn.Conv2d(width, out, 3, padding=1), *build_bn_relu(out)], make_gate(width, out)))
                width = out
            layers.append(nn.MaxPool2d(2))
        super().__init__(layers, init_cfg)


@MODELS.register_module()
class SPAMobileNetV2(SequentialBackbone):
    """MobileNetV2 with plain ReLU, two strides fewer, and a shortcut on every block of stride 1."""

    # Expansion, width, blocks and the first block's stride
    STAGES = ((1, 16, 1, 1), (6, 24, 2, 1), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))

    def __init__(self, variant: str = 'C', init_cfg: dict | None = None) -> None:
        make_gate, width = get_plain_gate_factory(variant), 32
        layers = [build_conv(3, width, 3), *build_bn_relu(width)]
        for expansion, out, count, first_stride in self.STAGES:
            for stride in [first_stride] + [1] * (count - 1):
                inner = expansion * width
                branch = [
                    build_conv(width, inner, 1),
                    *build_bn_relu(inner),
                    build_conv(inner, inner, 3, stride, groups=inner),
                ]
                branch += [*build_bn_relu(inner), *build_conv_bn(inner, out, 1)]
                projection = build_conv_bn(width, out, 1) if stride == 1 and width != out else []
                layers.append(Block(branch, make_gate(width, out), torch.add if stride == 1 else None, projection))
                width = out
        super().__init__([*layers, build_conv(width, 1280, 1), *build_bn_relu(1280)], init_cfg)


@MODELS.register_module()
class SPAResNeXt29(SequentialBackbone):
    """ResNeXt-29, 2×64d."""

    def __init__(self, variant: str = 'C', init_cfg: dict | None = None) -> None:
        make_gate, width = get_plain_gate_factory(variant), 64
        layers = [build_conv(3, width, 1), *build_bn_relu(width)]
        for inner, first_stride in ((128, 1), (256, 2), (512, 2)):
            for stride in (first_stride, 1, 1):
                out = 2 * inner
                branch = [
                    build_conv(width, inner, 1),
                    *build_bn_relu(inner),
                    build_conv(inner, inner, 3, stride, groups=2),
                ]
                branch += [*build_bn_relu(inner), *build_conv_bn(inner, out, 1)]
                projection = build_conv_bn(width, out, 1, stride) if width != out else []
                layers += [Block(branch, make_gate(width, out), torch.add, projection), nn.ReLU(inplace=True)]
                width = out
        super().__init__(layers, init_cfg)


@MODELS.register_module()
class SPADenseNet(SequentialBackbone):
    """DenseNet with blocks of 6, 12, 24 and 16 layers, and a gate on each layer's 12 new channels."""

    GROWTH = 12

    def __init__(self, variant: str = 'C', init_cfg: dict | None = None) -> None:
        # 12 // 16 is 0, so the pyramid's 21 cells count towards the hidden width.
        make_gate = get_plain_gate_factory(variant, reduction=3 if variant.startswith('SE') else Fraction(16, 21))
        width, inner = 2 * self.GROWTH, 4 * self.GROWTH
        layers: list[nn.Module] = [build_conv(3, width, 3)]
        for stage, count in enumerate((6, 12, 24, 16)):
            if stage:
                layers += [*build_bn_relu(width), build_conv(width, width // 2, 1), nn.AvgPool2d(2)]
                width //= 2
            for _ in range(count):
                branch = [
                    *build_bn_relu(width),
                    build_conv(width, inner, 1),
                    *build_bn_relu(inner),
                    build_conv(inner, self.GROWTH, 3),
                ]
                layers.append(Block(branch, make_gate(width, self.GROWTH), _concatenate))
                width += self.GROWTH
        super().__init__([*layers, *build_bn_relu(width)], init_cfg)


def _concatenate(new: Tensor, old: Tensor) -> Tensor:
    return torch.cat([new, old], dim=1)
