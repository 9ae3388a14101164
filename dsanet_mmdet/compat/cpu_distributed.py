"""mmengine's launchers select a CUDA device even where there is none, so they cannot start on CPUs.

Can go when `init_dist` supports gloo without a GPU.
"""

from typing import Any

import torch
from mmengine.dist import init_dist

from dsanet_mmdet.compat.patching import patch_attribute


def init_dist_on_cpu(launcher: str, **dist_cfg: Any) -> None:
    with patch_attribute(torch.cuda, 'set_device', lambda device: None):
        init_dist(launcher, **{**dist_cfg, 'backend': 'gloo'})
