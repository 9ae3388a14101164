"""A feature pyramid followed by self-attention."""

from collections.abc import Sequence
from typing import Any

from mmdet.registry import MODELS
from mmengine.model import BaseModule
from torch import Tensor, nn

from dsanet_mmdet.errors import UserError
from dsanet_mmdet.layers.padding import Extents
from dsanet_mmdet.models.attention import build_attention
from dsanet_mmdet.models.towers import TOWERS, TaskFeatures


@MODELS.register_module()
class DSANeck(BaseModule):
    """Runs any pyramid neck, then self-attention on some of its outputs.

    Args:
        fpn: The config of the pyramid neck, or a list of necks to run in turn.
        decoupled: One module for each task on a level, which needs the `DSANet` detector. Otherwise a level
            has one shared module, and the outputs are plain tensors that fit every detector.
        levels: Indices of the pyramid's outputs that get attention. By default all but the finest, which on
            RetinaNet's pyramid is the paper's P4–P7.
        attention: The config of the modules, or one for each of `levels`. Without a `type`, it holds the
            options of `SelfAttention`.
        channels: The width of every output, or of each. By default the pyramid's `out_channels`.
        num_outs: The number of outputs. By default the pyramid's `num_outs`, or one for each of its inputs.
    """

    takes_extents = True

    def __init__(
        self,
        fpn: dict | list[dict],
        decoupled: bool = True,
        levels: Sequence[int] | None = None,
        attention: dict | Sequence[dict] | None = None,
        channels: int | Sequence[int] | None = None,
        num_outs: int | None = None,
        init_cfg: dict | list[dict] | None = None,
    ) -> None:
        super().__init__(init_cfg)
        self.fpn = MODELS.build(fpn)
        self.decoupled = decoupled
        self.widths = _get_output_channels(fpn, channels, num_outs)
        available = range(len(self.widths))
        levels = available[1:] if levels is None else levels
        if not isinstance(levels, Sequence) or any(level not in available for level in levels):
            raise UserError(
                f"DSANeck's levels are a list of indices into the pyramid's outputs, from 0 (the finest) to "
                f'{available[-1]}. Got {levels}.'
            )
        configs = attention if isinstance(attention, Sequence) else [attention] * len(levels)
        if len(configs) != len(levels):
            raise UserError(f'DSANeck has {len(levels)} levels, and {len(configs)} configs in `attention`.')
        tasks = list(TOWERS) if decoupled else ['shared']
        self.attention = nn.ModuleDict(
            {
                str(level): build_attention(cfg, self.widths[level], tasks)
                for level, cfg in zip(levels, configs, strict=True)
            }
        )

    def forward(self, inputs: Sequence[Tensor], extents: Extents | None = None) -> tuple[Tensor | TaskFeatures, ...]:
        """Return (B, C, H, W) for each level, or `TaskFeatures` if decoupled, from the backbone features `inputs`."""
        pyramid = self.fpn(inputs)
        widths = [x.shape[1] for x in pyramid]
        if widths != self.widths:
            raise UserError(f'DSANeck expected outputs of widths {self.widths} from its fpn. Set channels={widths}.')
        return tuple(self._attend(str(level), x, extents) for level, x in enumerate(pyramid))

    def _attend(self, level: str, x: Tensor, extents: Extents | None) -> Tensor | TaskFeatures:
        if level not in self.attention:
            return TaskFeatures(x, x) if self.decoupled else x
        outputs = [module(x, extents) for module in self.attention[level].children()]
        return TaskFeatures(*outputs) if self.decoupled else outputs[0]

    @staticmethod
    def rename_stock_keys(state_dict: dict[str, Tensor], prefix: str) -> None:
        """Move the stock neck weights under `prefix` in `state_dict` to `prefix` + 'fpn.', in place."""
        for key in list(state_dict):
            if key.startswith(prefix) and not key.startswith((f'{prefix}fpn.', f'{prefix}attention.')):
                state_dict[f'{prefix}fpn.{key.removeprefix(prefix)}'] = state_dict.pop(key)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        self.rename_stock_keys(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _get_output_channels(
    fpn: dict | list[dict], channels: int | Sequence[int] | None, num_outs: int | None
) -> list[int]:
    settings = {key: value for neck in (fpn if isinstance(fpn, list) else [fpn]) for key, value in neck.items()}
    channels = channels or settings.get('out_channels')
    if isinstance(channels, Sequence):
        return list(channels)
    inputs = settings.get('in_channels')
    num_outs = num_outs or settings.get('num_outs') or (len(inputs) if isinstance(inputs, Sequence) else None)
    if channels is None or num_outs is None:
        raise UserError(f'DSANeck cannot infer the outputs of {settings["type"]}. Set `channels` and `num_outs`.')
    return [channels] * num_outs
