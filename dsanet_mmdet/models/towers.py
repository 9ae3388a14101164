"""Feeds the two towers of a stock head a feature map each, without touching the head's code.

A decoupled neck emits a `TaskFeatures` pair for each level. The head passes it along as if it were a tensor,
and a pre-hook on each tower's first layer picks that tower's half.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

from torch import Tensor, nn

from dsanet_mmdet.errors import UserError

TOWERS = {'cls': 'cls_convs', 'reg': 'reg_convs'}


class DecoupledFeaturesError(UserError, AttributeError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f'DSANeck(decoupled=True) gives each task its own features, but {cause}. Use the detector '
            "type='DSANet' with a head that has two towers (RetinaHead, FCOSHead, ATSSHead, GFLHead, ...), "
            'or set decoupled=False, which fits every detector.'
        )


class TaskFeatures(NamedTuple):
    """One level's features (B, C, H, W) for each task. Using the pair as one tensor raises a clear error."""

    cls: Tensor
    reg: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.cls.shape

    def __getattr__(self, name: str) -> NoReturn:
        raise DecoupledFeaturesError(f'this detector uses them as one tensor (.{name})')

    @classmethod
    def __torch_function__(cls, function: Any, *args: Any, **kwargs: Any) -> NoReturn:
        raise DecoupledFeaturesError(f'this detector uses them as one tensor ({function.__name__})')


def split_task_features(features: Sequence[Tensor | TaskFeatures]) -> tuple[list[Tensor], list[Tensor]]:
    """Return the levels for classification and those for regression. A plain tensor serves both."""
    pairs = [level if isinstance(level, TaskFeatures) else TaskFeatures(level, level) for level in features]
    return [pair.cls for pair in pairs], [pair.reg for pair in pairs]


def feed_towers(head: nn.Module) -> None:
    """Register hooks that make `head` accept `TaskFeatures` instead of tensors."""
    for task, name in TOWERS.items():
        tower = getattr(head, name, None)
        if not isinstance(tower, nn.ModuleList | nn.Sequential) or len(tower) == 0:
            raise DecoupledFeaturesError(f'{type(head).__name__} has no `{name}` tower')
        # Some heads keep a tower for each level.
        for layers in tower if isinstance(tower[0], nn.ModuleList) else [tower]:
            layers[0].register_forward_pre_hook(partial(_select_task_features, task))  # type: ignore[index]


def _select_task_features(task: str, layer: nn.Module, inputs: tuple) -> tuple:
    return tuple(getattr(x, task) if isinstance(x, TaskFeatures) else x for x in inputs)
