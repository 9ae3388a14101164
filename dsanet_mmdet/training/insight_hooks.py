"""The hooks that log γ, and write the metrics and the report."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from mmengine.dist import master_only
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from dsanet_mmdet.config import sizes
from dsanet_mmdet.evaluation.advice import Run
from dsanet_mmdet.evaluation.history import read_history
from dsanet_mmdet.evaluation.metric import get_last_evaluation
from dsanet_mmdet.models.attention import find_attention_modules
from dsanet_mmdet.runs.checkpoint import convert_to_primitives
from dsanet_mmdet.runs.run_directory import CONFIG, METRICS, REPORT, SCALARS, RunDirectory
from dsanet_mmdet.training.hooks import AFTER_CUSTOM_HOOKS

if TYPE_CHECKING:
    from dsanet_mmdet.training.runner import DSARunner


@HOOKS.register_module()
class GammaHook(Hook):
    """Sends γ for each level and task to the visualizer's back ends, every `interval` iterations."""

    priority = AFTER_CUSTOM_HOOKS

    def __init__(self, interval: int) -> None:
        self.interval = interval

    def before_train(self, runner: 'DSARunner') -> None:
        modules = find_attention_modules(runner.bare_model)
        self.gammas: dict[str, Any] = {
            f'gamma/{placement.name}': placement.module.gamma for placement in modules if placement.learns_gamma
        }

    def after_train_iter(
        self, runner: 'DSARunner', batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        ends_epoch = self.end_of_epoch(runner.train_dataloader, batch_idx)
        if self.gammas and (ends_epoch or self.every_n_inner_iters(batch_idx, self.interval)):
            values = torch.stack(list(self.gammas.values())).tolist()
            runner.visualizer.add_scalars(dict(zip(self.gammas, values, strict=True)), step=runner.iter + 1)


@HOOKS.register_module()
class ResultsHook(Hook):
    """Writes each evaluation's figures, and a report at the end."""

    priority = AFTER_CUSTOM_HOOKS

    @master_only
    def after_val_epoch(self, runner: 'DSARunner', metrics: dict) -> None:
        runner.directory.save_metrics(convert_to_primitives(metrics))

    after_test_epoch = after_val_epoch

    @master_only
    def after_train(self, runner: 'DSARunner') -> None:
        from dsanet_mmdet.evaluation.report import render_report

        directory, title = runner.directory, Path(runner.cfg.filename or runner.work_dir).stem
        logs, run = (
            (Path(runner.work_dir).glob(SCALARS), _describe_run(runner)) if _is_of_this_run(runner) else ((), None)
        )
        evaluation = get_last_evaluation(runner.val_loop if runner.is_training else runner.test_loop)
        if evaluation and runner.stored_thresholds:
            evaluation = replace(evaluation, thresholds=runner.stored_thresholds)
        metrics = directory.read_metrics() if directory.find(METRICS) else {}
        page = render_report(title, metrics, read_history(sorted(logs)), evaluation, run)
        runner.logger.info(f'Report: {directory.write_text(REPORT, page)}')

    after_test = after_train


def _is_of_this_run(runner: 'DSARunner') -> bool:
    """Return whether the model belongs to the run directory. Another model may be tested there."""
    tested = Path(runner.cfg.get('load_from') or '').resolve()
    return runner.is_training or tested in map(Path.resolve, RunDirectory(runner.work_dir).list_checkpoints())


def _describe_run(runner: 'DSARunner') -> Run | None:
    cfg, config = runner.cfg, RunDirectory(runner.work_dir).find(CONFIG)
    if not config or not isinstance(epochs := (cfg.get('train_cfg') or {}).get('max_epochs'), int):
        return None
    if config.parent != Path.cwd() and config.is_relative_to(Path.cwd()):
        config = config.relative_to(Path.cwd())
    length = ('--minutes', cfg.minutes) if cfg.get('minutes') else ('--epochs', epochs)
    return Run(str(config), str(config.parent), length, sizes.get_shared_scale(cfg))
