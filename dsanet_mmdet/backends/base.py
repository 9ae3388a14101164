"""What a device can change about the fast path."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from torch import nn

from dsanet_mmdet.models.retina_head import TowerRunner


class Backend:
    """The defaults suit any device."""

    def supports_channels_last(self, conv: nn.Conv2d) -> bool:
        """Return whether `conv` may run in channels-last, and so be replaced by a `FusedConv2d`."""
        return True

    def prepare_model(self, model: nn.Module) -> None:
        """Adapt `model`, whose convolutions have been replaced, to the device."""

    def prepare_part(self, part: nn.Module) -> Sequence[AbstractContextManager]:
        """Adapt `part`, such as a backbone or a head, and return the contexts to enter around each of its calls."""
        return ()

    def get_tower_runners(self, precision: str) -> tuple[TowerRunner | None, TowerRunner | None]:
        """Return the functions that run a RetinaNet head for its loss and for prediction. None selects `forward`."""
        return None, None
