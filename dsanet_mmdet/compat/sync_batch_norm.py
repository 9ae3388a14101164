"""mmcv's `MMSyncBN` needs compiled ops. mmdet's configs use it for empty batches, which torch's now handles too.

torch's weights each device's statistics by its number of samples, where mmcv's default weights devices equally.
Can go with `missing_ops.py`.
"""

from types import ModuleType

import mmcv
from mmengine.registry import MODELS
from torch import nn

from dsanet_mmdet.compat.missing_ops import has_compiled_ops


def register_replacement(sync_bn: ModuleType) -> None:
    if not has_compiled_ops(mmcv):
        MODELS.register_module('MMSyncBN', force=True, module=nn.SyncBatchNorm)
