"""The hooks that every run of ours has."""

import math
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from mmengine.dist import broadcast
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from dsanet_mmdet.backends import cache_weights
from dsanet_mmdet.data.seeding import seed_everything
from dsanet_mmdet.errors import UserError, format_truncated
from dsanet_mmdet.training.checkpoint_hook import select_monitored_metric
from dsanet_mmdet.training.loops import should_validate_after

if TYPE_CHECKING:
    from dsanet_mmdet.training.runner import DSARunner

AFTER_CUSTOM_HOOKS = 51  # A priority just below 'NORMAL'


@HOOKS.register_module()
class FiniteLossHook(Hook):
    """Stops at a loss that is not finite. A gradient overflow that fp16's loss scaler skips leaves it finite."""

    priority = 'HIGHEST'

    def __init__(self, precision: str) -> None:
        self.precision = precision

    def after_train_iter(
        self, runner: 'DSARunner', batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        losses = {name: value.detach().float() for name, value in outputs.items() if isinstance(value, torch.Tensor)}
        norm = getattr(runner.optim_wrapper, 'grad_norm', None)
        # One wait for the device, where logging the values in turn would wait for each.
        values = torch.stack([*losses.values(), *([] if norm is None else [norm])]).tolist()
        outputs.update(zip(losses, values, strict=False))
        if norm is not None:
            runner.message_hub.update_scalar('train/grad_norm', values[-1])
        if math.isfinite(outputs['loss']):
            return
        non_finite = ', '.join(f'{name} is {value}' for name, value in outputs.items() if not math.isfinite(value))
        images = (sample.get('img_path', sample.get('sample_idx')) for sample in data_batch['data_samples'])
        overflow = ' If fp16 has overflowed, --precision fp32 is enough.' if self.precision == 'fp16' else ''
        raise UserError(
            f'The loss is not finite at iteration {runner.iter + 1} (epoch {runner.epoch + 1}): {non_finite}. No '
            f'checkpoint has these weights. The images: {format_truncated(images, 16)}. Lower the learning rate '
            '(--cfg-options optim_wrapper.optimizer.lr=...) or clip gradients (optim_wrapper.clip_grad.max_norm=35), '
            f'then --resume.{overflow}'
        )


@HOOKS.register_module()
class SeedStepHook(Hook):
    """Seeds the model's own randomness by iteration, so that a resumed run draws what an uninterrupted one would."""

    priority = AFTER_CUSTOM_HOOKS

    def before_train_iter(self, runner: 'DSARunner', batch_idx: int, data_batch: Any = None) -> None:
        seed_everything(runner.seed, runner.rank, runner.iter)


@HOOKS.register_module()
class ShareBuffersHook(Hook):
    """Evaluates, on every device, the BN statistics that the checkpoint has: those of the first."""

    priority = 'HIGHEST'

    def before_val(self, runner: 'DSARunner') -> None:
        for buffer in runner.model.buffers() if runner.distributed else ():
            broadcast(buffer)


@HOOKS.register_module()
class ValidateOnResumeHook(Hook):
    """Validates the resumed checkpoint if that is due, because the earlier run may have ended before it."""

    priority = 'LOWEST'

    def before_train(self, runner: 'DSARunner') -> None:
        if should_validate_after(runner, runner.iter):
            runner.val_loop.run()


@HOOKS.register_module()
class CacheWeightsHook(Hook):
    """Prepares the weights once for each evaluation. EMAHook swaps them just before and after it."""

    priority = AFTER_CUSTOM_HOOKS

    def __init__(self) -> None:
        self.contexts = ExitStack()

    def before_val_iter(self, runner: 'DSARunner', batch_idx: int, data_batch: Any = None) -> None:
        if batch_idx == 0:
            self.contexts.enter_context(cache_weights(runner.model))

    def after_val_epoch(self, runner: 'DSARunner', metrics: dict) -> None:
        self.contexts.close()

    before_test_iter, after_test_epoch = before_val_iter, after_val_epoch


@HOOKS.register_module()
class PatienceHook(Hook):
    """Ends the run once `patience` epochs have not raised the best validated score."""

    priority = AFTER_CUSTOM_HOOKS

    def __init__(self, patience: int) -> None:
        self.patience = patience

    def after_val_epoch(self, runner: 'DSARunner', metrics: dict) -> None:
        if not runner.is_training:
            return
        if not (key := select_monitored_metric(metrics)):
            raise UserError(f'--patience needs an AP or an accuracy, and the metrics are {", ".join(metrics)}.')
        best, epoch = runner.message_hub.get_info('best_so_far', (-math.inf, 0))
        if metrics[key] > best:
            runner.message_hub.update_info('best_so_far', (float(metrics[key]), runner.epoch))
        elif runner.epoch - epoch >= self.patience and runner.epoch < runner.max_epochs:
            runner.train_loop.stop_training = True
            runner.logger.info(f'Stopping early, since {key} has not risen since epoch {epoch}')
