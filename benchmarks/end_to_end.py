"""Training and inference through the runners that users start, data loading included."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.model.efficient_conv_bn_eval import turn_on_efficient_conv_bn_eval
from mmengine.optim import OptimWrapper
from mmengine.runner import Runner
from mmengine.utils import apply_to
from torch import Tensor, nn
from torchvision.ops import sigmoid_focal_loss

from benchmarks import inputs
from benchmarks.measuring import DEVICE, Measurement, measure, read_clock, read_peak_memory, reset_peak_gpu_memory
from benchmarks.profiling import create_profiler, summarize_profile
from dsanet_mmdet.config.flags import Flags
from dsanet_mmdet.nested import iter_sections
from dsanet_mmdet.runs.config_files import load_config
from dsanet_mmdet.runtime.devices import DTYPES, resolve_precision
from dsanet_mmdet.runtime.process import count_available_cores, tune_process

PEERS = ('shipped', 'tuned')


@dataclass(frozen=True)
class Job:
    contender: str  # One of PEERS, or the name of a config of ours
    task: str  # 'train' or 'test'
    batch: int
    steps: int
    rounds: int
    data: Path
    scratch: Path
    scale: tuple[int, int] | None = (1000, 600)  # None keeps the config's own
    precision: str = resolve_precision('auto', DEVICE)  # Shipped stock is always in fp32.
    profiled_steps: int = 0  # At most `steps`


class Finished(Exception):
    pass


class StepTimer(Hook):
    """Times the second pass over the batches as one span. The first pass warms up each image shape.

    The device is synchronised only at both ends of the span. With `profiled_steps`, a profile follows it.
    """

    priority = 'LOWEST'

    def __init__(self, steps: int, profiled_steps: int) -> None:
        self.steps, self.profiled_steps, self.completed_steps = steps, profiled_steps, 0
        self.profiler = create_profiler()

    def _after_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        self.completed_steps += 1
        if self.completed_steps == self.steps:
            reset_peak_gpu_memory()  # cuDNN's search for algorithms allocates workspaces that no later step needs.
            self.start_time = read_clock()
        elif self.completed_steps == 2 * self.steps:
            self.result = Measurement((read_clock() - self.start_time) / self.steps, read_peak_memory())
            if not self.profiled_steps:
                raise Finished
            self.profiler.start()
        elif self.completed_steps == 2 * self.steps + self.profiled_steps:
            self.profiler.stop()
            self.result = self.result._replace(profile=summarize_profile(self.profiler, self.profiled_steps))
            raise Finished


class CpuAmpOptimWrapper(OptimWrapper):
    """What `AmpOptimWrapper` does in bf16, which it refuses to do on the CPU."""

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        with torch.autocast('cpu', torch.bfloat16):
            yield


class FusedFocalLoss(nn.Module):
    """RetinaNet's focal loss as fused kernels, which compiled mmcv has only for fp32 and fp16."""

    @torch.compile(dynamic=True)
    def forward(self, logits: Tensor, labels: Tensor, weights: Tensor, avg_factor: int) -> Tensor:
        one_hot = labels[:, None] == torch.arange(logits.shape[1], device=labels.device)
        return (sigmoid_focal_loss(logits.float(), one_hot.float()) * weights[:, None]).sum() / avg_factor


def build_config(job: Job) -> Config:
    cfg = inputs.load_stock_config() if job.contender in PEERS else load_config(job.contender)
    cfg.model.backbone.init_cfg = None
    for split, loader in (('train', cfg.train_dataloader), ('val', cfg.test_dataloader)):
        images = _select_landscape_images(
            job.data / 'annotations' / f'instances_{split}2017.json', job.batch * job.steps
        )
        loader.update(batch_size=job.batch, batch_sampler=None)
        loader.sampler.shuffle = False
        loader.dataset.update(data_root=f'{job.data}/', indices=images * 3, filter_cfg=None)
    for step in iter_sections([cfg.train_dataloader, cfg.test_dataloader]):
        if job.scale and 'scale' in step:
            step['scale'] = job.scale
    cfg.fit_to_data = None
    cfg.test_evaluator.ann_file = str(job.data / 'annotations' / 'instances_val2017.json')
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = cfg.default_hooks.checkpoint = None
    cfg.optim_wrapper.optimizer.lr = 1e-6  # Random weights would diverge.
    cfg.work_dir, cfg.randomness = mkdtemp(dir=job.scratch), dict(seed=0)
    cfg.load_from = str(get_weights_path(job))
    return cfg


def get_weights_path(job: Job) -> Path:
    return job.scratch / f'{"stock" if job.contender in PEERS else Path(job.contender).name}.pth'


def prepare_weights(job: Job) -> None:
    inputs.write_weights(build_config(job).model, min((job.data / 'val2017').iterdir()), get_weights_path(job))


def run(job: Job) -> Measurement:
    cfg, timer = build_config(job), StepTimer(job.steps, job.profiled_steps)
    runner = _build_stock_runner(cfg, job) if job.contender in PEERS else _build_our_runner(cfg, job)
    runner.register_hook(timer)
    with suppress(Finished):
        runner.train() if job.task == 'train' else runner.test()
    return timer.result


def load_images(job: Job) -> Measurement:
    """The training loader alone, for three passes over the batches."""
    cfg = build_config(job)
    runner = _build_stock_runner(cfg, job) if job.contender in PEERS else _build_our_runner(cfg, job)
    return measure(lambda: sum(1 for _ in runner.train_dataloader))


def _select_landscape_images(annotations: Path, count: int) -> list[int]:
    """Training groups images by orientation. Fixing the batches gives every contender the same ones."""
    images = json.loads(annotations.read_bytes())['images']
    return list(islice(cycle(row for row, image in enumerate(images) if image['width'] >= image['height']), count))


def _build_our_runner(cfg: Config, job: Job) -> Runner:
    from dsanet_mmdet.training.jobs import build_runner
    from dsanet_mmdet.training.plan import plan_training

    return build_runner(plan_training(cfg, Flags(precision=job.precision)))


def _build_stock_runner(cfg: Config, job: Job) -> Runner:
    if job.contender == 'shipped':
        return Runner.from_cfg(cfg)
    tune_process()
    cfg.optim_wrapper.optimizer.fused = True
    if DEVICE == 'cuda':
        cfg.env_cfg.cudnn_benchmark = cfg.model.data_preprocessor.non_blocking = True
        for loader in (cfg.train_dataloader, cfg.test_dataloader):
            loader.update(num_workers=min(8, count_available_cores()), pin_memory=True)
    if DEVICE == 'cuda' and job.precision != 'fp32':
        cfg.optim_wrapper.update(type='AmpOptimWrapper', dtype=str(DTYPES[job.precision]).removeprefix('torch.'))
    runner = Runner.from_cfg(cfg)
    if DEVICE == 'cpu' and job.precision != 'fp32':
        runner.optim_wrapper['type'] = CpuAmpOptimWrapper
    tune_model(runner.model, job)
    return runner


def tune_model(model: Any, job: Job) -> None:
    model.to(memory_format=torch.channels_last)
    turn_on_efficient_conv_bn_eval(model, 'backbone')
    if DEVICE == 'cuda' and job.task == 'train':
        model.bbox_head.loss_cls = FusedFocalLoss()
    if job.task == 'test' and job.precision != 'fp32':  # Decoding in half precision would move the boxes by pixels.
        autocast = torch.autocast(DEVICE, DTYPES[job.precision])
        model.extract_feat, head = autocast(model.extract_feat), autocast(model.bbox_head.forward)
        model.bbox_head.forward = lambda x: apply_to(head(x), torch.is_tensor, Tensor.float)
