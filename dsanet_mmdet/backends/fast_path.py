"""Runs a model's network in channels-last and mixed precision, and everything else in fp32.

Autocast covers only the `forward` of the network's parts. Targets, losses, decoding and NMS run outside of
those, on outputs that are cast back.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from mmdet.models import AnchorFreeHead, AnchorHead, SingleStageDetector
from mmengine.logging import print_log
from torch import nn

from dsanet_mmdet.backends.base import Backend
from dsanet_mmdet.backends.cpu import CpuBackend
from dsanet_mmdet.backends.cuda import CudaBackend
from dsanet_mmdet.backends.fusing import fuse_modules
from dsanet_mmdet.backends.part_runner import PartRunner
from dsanet_mmdet.models.retina_head import FastRetinaHead
from dsanet_mmdet.runtime.devices import DTYPES

BACKENDS = {'cpu': CpuBackend, 'cuda': CudaBackend}
HEAD_NAMES = ('bbox_head', 'rpn_head', 'mask_head', 'shared_head')
CHANNELS_LAST_HEAD_TYPES = (AnchorHead, AnchorFreeHead)  # They permute their outputs to that layout themselves.


def apply_fast_path(model: nn.Module, precision: str, device: str | torch.device) -> None:
    """Change how `model` runs, but neither its weights nor their names. It must then run on that type of `device`."""
    device_type = torch.device(device).type
    backend = BACKENDS.get(device_type, Backend)()
    for module in model.modules():
        # A subclass may call `view` on its weight, as weight standardisation does.
        if type(module) is nn.Conv2d and backend.supports_channels_last(module):
            module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    fuse_modules(model, backend.supports_channels_last)
    backend.prepare_model(model)
    for module, runner in _create_part_runners(model, backend, precision, device_type).items():
        runner.install()
        if isinstance(module, FastRetinaHead):
            _install_tower_runners(module, runner, backend, precision)


def compile_network(model: nn.Module, **options: Any) -> None:
    """Apply `torch.compile(**options)` to the convolutional parts of `model`, once for all image sizes."""
    options = {'dynamic': True, **options}
    for part in (*_find_feature_extractors(model), *_find_modules(model, HEAD_NAMES.__contains__)):
        getattr(part, 'fpn', part).compile(**options)
        for name in ('loss_runner', 'prediction_runner'):
            if tower_runner := getattr(part, name, None):
                setattr(part, name, torch.compile(tower_runner, **options))


def _create_part_runners(
    model: nn.Module, backend: Backend, precision: str, device_type: str
) -> dict[nn.Module, PartRunner]:
    runners = {
        module: PartRunner(module, device_type, torch.float32, converts_inputs=True)
        for module in model.modules()
        if type(module).__module__.startswith('mmcv.ops')  # mmcv's kernels take neither bf16 nor channels-last.
    }
    dtype, heads = None if precision == 'fp32' else DTYPES[precision], _find_modules(model, HEAD_NAMES.__contains__)
    for part in (*_find_feature_extractors(model), *heads):
        runners[part] = PartRunner(part, device_type, dtype, backend.prepare_part(part))
    for head in heads:
        runners[head].checks_outputs = True
        runners[head].upcasts_outputs = dtype is not None and not isinstance(head, FastRetinaHead)
    last_extractor = getattr(model, 'neck', None) or getattr(model, 'backbone', None)
    feeds_head_directly = isinstance(model, SingleStageDetector) and hasattr(model, 'bbox_head')
    if dtype and last_extractor is not None and not feeds_head_directly:
        runners[last_extractor].upcasts_outputs = True  # RoI layers and transformers read these in fp32.
    for head in _find_modules(model, lambda name: name.endswith('_head')):
        # CenterNet, Grid R-CNN and others call `view` on their outputs, which fails in channels-last.
        if not isinstance(head, CHANNELS_LAST_HEAD_TYPES):
            runners.setdefault(head, PartRunner(head, device_type)).makes_outputs_contiguous = True
    return runners


def _install_tower_runners(head: FastRetinaHead, runner: PartRunner, backend: Backend, precision: str) -> None:
    if not head.has_plain_towers():
        return
    if overridden := head.list_overridden_methods():
        print_log(f'{type(head).__name__} overrides {", ".join(overridden)}, so its towers run densely.', 'current')
        return
    head.loss_runner, head.prediction_runner = (
        tower_runner and partial(runner.run, tower_runner) for tower_runner in backend.get_tower_runners(precision)
    )


def _find_feature_extractors(model: nn.Module) -> list[nn.Module]:
    return [part for name in ('backbone', 'neck', 'proposer') if (part := getattr(model, name, None)) is not None]


def _find_modules(model: nn.Module, matches_name: Callable[[str], bool]) -> list[nn.Module]:
    """Return the submodules whose attribute name matches. A cascade's list of heads is replaced by its entries."""
    matches = [module for path, module in model.named_modules() if matches_name(path.rpartition('.')[2])]
    return [module for entry in matches for module in (entry if isinstance(entry, nn.ModuleList) else [entry])]
