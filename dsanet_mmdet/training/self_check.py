"""`dsanet doctor --check`: tries the fast path on this machine's own device."""

import copy
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from mmdet.registry import MODELS
from mmdet.testing import demo_mm_inputs
from mmengine.registry import init_default_scope

from dsanet_mmdet.backends import apply_fast_path, cache_weights
from dsanet_mmdet.data.scenes import write_scenes
from dsanet_mmdet.runs.config_files import load_config
from dsanet_mmdet.runs.run_directory import RunDirectory
from dsanet_mmdet.runtime.devices import DTYPES, resolve_precision, select_device
from dsanet_mmdet.runtime.process import tune_process

TOLERANCES = {'fp32': 0.01, 'bf16': 0.15, 'fp16': 0.15}  # A GPU's fp32 convolutions have only 10 bits by default.
MIN_AP50 = 0.4


class Finding(NamedTuple):
    has_passed: bool | None  # None for a measurement that has no pass criterion
    text: str


def run_checks() -> Iterator[Finding]:
    """Yield the result of each check and measurement on the default device."""
    tune_process()
    init_default_scope('mmdet')
    device = select_device()
    precision = resolve_precision('auto', device)
    yield from (check_fast_path(device, name) for name in dict.fromkeys(['fp32', precision]))
    yield check_learning()
    yield from measure_speeds(device, precision)


def check_fast_path(device: str, precision: str) -> Finding:
    """Compare the losses and gradients of the fast path in `precision` on `device` with the plain fp32 model's."""
    torch.manual_seed(0)
    plain = _build_model('dsanet-conf_spa-r50_fpn_1x_coco', depth=18).to(device).train()
    for name, weight in plain.named_parameters():
        if name.endswith(('gamma', 'excite.weight', 'bn2.weight')):  # They start at 0, which would hide their layers.
            torch.nn.init.uniform_(weight, 0.1, 0.3)
    fast, data = copy.deepcopy(plain), _build_batch([(256, 320), (320, 224)])
    apply_fast_path(fast, precision, device)
    inputs, samples = plain.data_preprocessor(data, True).values()
    truths = [sample.gt_instances for sample in samples], [sample.metainfo for sample in samples]
    losses = fast.loss(inputs, samples), plain.bbox_head.loss_by_feat(*plain(inputs, samples), *truths)
    results = []
    for model, model_losses in zip((fast, plain), losses, strict=True):
        scale = 256 if precision == 'fp16' else 1
        gradients = torch.autograd.grad(
            scale * torch.stack(list(model_losses.values())).sum(), [p for p in model.parameters() if p.requires_grad]
        )
        results.append(
            (
                torch.stack(list(model_losses.values())).detach(),
                torch.cat([gradient.flatten() for gradient in gradients]),
            )
        )
    errors = [float((actual - expected).norm() / expected.norm()) for actual, expected in zip(*results, strict=True)]
    text = 'In {}, the fast path differs from the plain one by {:.0e} in its losses, and {:.0e} in its gradients.'
    return Finding(all(error < TOLERANCES[precision] for error in errors), text.format(precision, *errors))


def check_learning() -> Finding:
    """Train briefly on drawn scenes in a subprocess, and compare the AP50 with `MIN_AP50`."""
    with TemporaryDirectory() as directory:
        write_scenes(Path(directory, 'scenes'), train=640, val=48)
        flags = [f'--data={directory}/scenes', f'--work-dir={directory}', '--epochs=3']
        command = [sys.executable, '-m', 'dsanet_mmdet', 'train', 'dsanet-conf_spa-r18_fpn_demo', *flags]
        done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, 'DSANET_CACHE': directory})
        if done.returncode:
            return Finding(False, f'A short training fails:\n{done.stderr[-2000:]}')
        figure = RunDirectory(directory).read_metrics()['coco/bbox_mAP_50']
    return Finding(
        figure > MIN_AP50, f'A short training on drawn scenes reaches AP50 {figure:.2f}, and needs {MIN_AP50}.'
    )


def measure_speeds(device: str, precision: str) -> Iterator[Finding]:
    """Yield our and stock's throughput on `device`, both in `precision` and channels-last, without NMS work."""
    ours, stock = (
        _build_model('dsanet-conf_r50_fpn_1x_coco').to(device),
        _build_model('retinanet_r50_fpn_1x_coco', head='RetinaHead'),
    )
    apply_fast_path(ours, precision, device)
    stock.to(device, memory_format=torch.channels_last)
    size, repeats = ((320, 416), 2) if device == 'cpu' else ((608, 800), 10)
    for work, images in (('Training', 2), ('Inference', 1)):
        rates = []
        for model in (ours, stock):
            half = torch.autocast(device, DTYPES[precision], enabled=model is stock and precision != 'fp32')
            step = half(_make_step(model.train(work == 'Training'), _build_batch([size] * images)))
            with nullcontext() if model.training else cache_weights(model):
                rates.append(images / _measure_seconds(step, device, repeats))
        yield Finding(
            None, f'{work} at {size[1]}x{size[0]}: {rates[0]:.1f} images/s, and stock RetinaNet {rates[1]:.1f}.'
        )


def _make_step(model: Any, data: dict) -> Callable[[], Any]:
    if not model.training:
        return torch.no_grad()(lambda: model.test_step(data))
    return lambda: model.parse_losses(model(**model.data_preprocessor(data, True), mode='loss'))[0].backward()


def _measure_seconds(work: Callable[[], Any], device: str, repeats: int) -> float:
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        work()
        getattr(torch, device).synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def _build_model(name: str, depth: int = 50, head: str | None = None) -> Any:
    cfg = load_config(name).model
    cfg.backbone.update(init_cfg=None, depth=depth)
    cfg.neck.get('fpn', cfg.neck).update({'in_channels': [64, 128, 256, 512]} if depth == 18 else {})
    cfg.bbox_head.type = head or cfg.bbox_head.type
    model = MODELS.build(cfg)
    torch.nn.init.constant_(model.bbox_head.retina_cls.bias, -4.6)
    return model


def _build_batch(sizes: list[tuple[int, int]]) -> dict:
    return demo_mm_inputs(len(sizes), [[3, *size] for size in sizes], num_items=[7] * len(sizes))
