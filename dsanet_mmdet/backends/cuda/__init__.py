"""The fast path on a GPU, which at small batches is bound by the number of kernel launches."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from torch import nn

from dsanet_mmdet.backends.base import Backend
from dsanet_mmdet.backends.cuda.packing import run_packed_towers
from dsanet_mmdet.backends.cuda.weight_groups import create_weight_groups
from dsanet_mmdet.models.retina_head import TowerRunner


class CudaBackend(Backend):
    def prepare_part(self, part: nn.Module) -> Sequence[AbstractContextManager]:
        return create_weight_groups(part)

    def get_tower_runners(self, precision: str) -> tuple[TowerRunner | None, TowerRunner | None]:
        return run_packed_towers, None
