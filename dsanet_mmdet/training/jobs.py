"""Training and testing, from a config and the commands' flags."""

from collections.abc import Sequence
from pathlib import Path

import torch
from mmdet.utils import setup_cache_size_limit_of_dynamo
from mmengine.config import Config
from mmengine.dist import barrier, is_distributed
from mmengine.registry import RUNNERS
from mmengine.runner import Runner

from dsanet_mmdet.config.flags import Flags
from dsanet_mmdet.data.sets import Data
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.evaluation.pickled import PickledPredictions
from dsanet_mmdet.runs.checkpoint import Checkpoint
from dsanet_mmdet.runtime.process import tune_process
from dsanet_mmdet.training.plan import Plan, plan_testing, plan_training
from dsanet_mmdet.training.runner import DSARunner


def train(config: Config, flags: Flags, opened: Data | None = None, notes: Sequence[str] = ()) -> Path:
    """Train `config` on `opened`, by default the data of `flags`. Log `notes`, and return the run directory."""
    plan = plan_training(config, flags, opened, claims_directory=True)
    (runner := build_runner(plan._replace(notes=[*notes, *plan.notes]))).train()
    _leave_process_group()
    return Path(runner.work_dir)


def test(config: Config, flags: Flags, checkpoint: str | Checkpoint, pickle_to: Path | None = None) -> None:
    """Evaluate `checkpoint` with `config` and `flags`. `pickle_to` receives the predictions."""
    runner = build_runner(plan_testing(config, flags, checkpoint))
    if flags.show_dir and any(Path(runner.log_dir, flags.show_dir).glob('*')):
        raise UserError(f'--show-dir {flags.show_dir} has files, which pictures would replace. Name a new directory.')
    if pickle_to:
        runner.test_evaluator.metrics.append(PickledPredictions(pickle_to))
    runner.test()
    _leave_process_group()


def build_runner(plan: Plan) -> Runner:
    """Return the runner that the config of `plan` names."""
    tune_process()
    setup_cache_size_limit_of_dynamo()
    cfg = plan.job.cfg
    if issubclass(kind := RUNNERS.get(cfg.runner_type) or Runner, DSARunner):
        return kind.from_plan(plan)
    resuming = dict(resume=True, load_from=plan.checkpoint.source) if plan.resumes and plan.checkpoint else {}
    return RUNNERS.build(Config({**cfg, **resuming}, filename=cfg.filename))


def _leave_process_group() -> None:
    """Wait for all processes, and then destroy the process group."""
    if is_distributed():
        barrier()
        torch.distributed.destroy_process_group()
