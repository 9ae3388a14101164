"""Saves checkpoints so that neither a killed process nor a full disk destroys a completed one."""

import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmengine.dist import master_only
from mmengine.hooks import CheckpointHook
from mmengine.registry import HOOKS
from mmengine.runner import save_checkpoint

from dsanet_mmdet.errors import UserError
from dsanet_mmdet.evaluation.metric import get_last_evaluation
from dsanet_mmdet.evaluation.operating_point import Thresholds
from dsanet_mmdet.runs.checkpoint import build_checkpoint_entry, convert_to_primitives, read_checkpoint
from dsanet_mmdet.runs.run_directory import BEST, RESUMABLE
from dsanet_mmdet.training.loops import should_validate_after
from dsanet_mmdet.training.resuming import build_model_record, capture_state, collect_resume_conditions

if TYPE_CHECKING:
    from dsanet_mmdet.training.runner import DSARunner

DEFAULT_MONITORED_METRIC = re.compile(r'[_/](m?AP|AR@\d+|PQ|top1)$')


def select_monitored_metric(metrics: dict) -> str | None:
    """Return the first key of `metrics` that is an AP, AR, PQ or top-1 accuracy, or None."""
    return next(filter(DEFAULT_MONITORED_METRIC.search, metrics), None)


@HOOKS.register_module()
class SafeCheckpointHook(CheckpointHook):
    """mmengine's `CheckpointHook` for local directories, on top of the runner's `RunDirectory`.

    A checkpoint holds the thresholds that its validation finds. So it waits in memory for that, and is written once.
    """

    def __init__(self, *args: Any, save_best: Any = ..., **kwargs: Any) -> None:
        super().__init__(*args, save_best='auto' if save_best is ... else save_best, **kwargs)
        self.monitors_by_default = save_best is ...
        self.best_scores: dict[str, float] = {}
        self.pending: tuple[int, dict] | None = None

    def save_pending(self, runner: 'DSARunner', thresholds: Thresholds | None = None) -> None:
        """Write the checkpoint that is held in memory, if any, with the score `thresholds`."""
        if self.pending:
            step, content = self.pending
            self.last_ckpt = self._write(runner, content, thresholds, RESUMABLE, step, self.max_keep_ckpts)
            self.pending = None

    @master_only
    def after_val_epoch(self, runner: 'DSARunner', metrics: dict) -> None:
        if not runner.is_training:
            return
        point = (evaluation := get_last_evaluation(runner.val_loop)) and evaluation.operating_point
        thresholds = point.thresholds if point else None
        if self.pending:
            self.pending[1]['meta']['figures'] = convert_to_primitives(metrics)
        self.save_pending(runner, thresholds)
        if self.save_best and 'auto' in self.key_indicators and self.monitors_by_default:
            self._init_rule(['greater'], [select_monitored_metric(metrics) or 'auto'])
        elif self.save_best and 'auto' in self.key_indicators and metrics:
            self._init_rule(self.rules, list(metrics)[:1])
        for key in [key for key in self.key_indicators if key != 'auto'] if self.save_best and metrics else ():
            if key not in metrics:
                raise UserError(
                    f"save_best='{key}' is none of the metrics: {', '.join(metrics)}. Correct it, and --resume."
                )
            if key not in self.best_scores and (
                earlier := list(runner.directory.list_checkpoints(re.escape(f'{BEST} {key}')))
            ):
                self.best_scores[key] = read_checkpoint(earlier[-1]).content['meta'].get('best_score', metrics[key])
            if key not in self.best_scores or self.is_better_than[key](metrics[key], self.best_scores[key]):
                self.best_scores[key] = metrics[key]
                content = capture_state(
                    runner,
                    dict(epoch=runner.epoch, iter=runner.iter, best_score=metrics[key], figures=metrics),
                    False,
                    False,
                )
                step, prefix = runner.epoch if self.by_epoch else runner.iter, f'best_{key}_'.replace('/', '_')
                self.best_ckpt_path = self._write(runner, content, thresholds, f'{BEST} {key}', step, 1, prefix)
                runner.logger.info(f'The best {key} so far, {metrics[key]:.4f}, is in {Path(self.best_ckpt_path).name}')

    @master_only
    def _save_checkpoint_with_step(self, runner: 'DSARunner', step: int, meta: dict) -> None:
        self.save_pending(runner)
        content = capture_state(runner, meta, self.save_optimizer, self.save_param_scheduler)
        if broken := next((name for name, value in content['state_dict'].items() if not value.isfinite().all()), None):
            raise UserError(
                f'{broken} is not finite after iteration {runner.iter}, so no checkpoint was saved. Lower the '
                'learning rate or set optim_wrapper.clip_grad.max_norm=35, then --resume.'
            )
        self.pending = step, content
        if not should_validate_after(runner, meta['iter']):
            self.save_pending(runner)

    def _write(
        self,
        runner: 'DSARunner',
        content: dict,
        thresholds: Thresholds | None,
        kind: str,
        step: int,
        keep: int,
        prefix: str = '',
    ) -> str:
        record = build_model_record(runner)
        if thresholds:
            record = replace(record, score_threshold=thresholds.overall, class_thresholds=thresholds.by_class)
        content['meta']['dsanet'] = build_checkpoint_entry(record, collect_resume_conditions(runner))
        path = Path(self.out_dir, prefix + self.filename_tmpl.format(step))
        return str(
            runner.directory.add_checkpoint(path, kind, step, lambda to: save_checkpoint(content, str(to)), keep)
        )
