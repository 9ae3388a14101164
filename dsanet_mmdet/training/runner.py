"""mmengine's Runner, with the fast path and the run safety."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.device import get_device
from mmengine.dist import broadcast
from mmengine.logging import MMLogger
from mmengine.model import BaseTTAModel, MMDistributedDataParallel, is_model_wrapper
from mmengine.registry import RUNNERS
from mmengine.runner import Runner
from torch import nn
from torch.utils.data import DataLoader

from dsanet_mmdet.backends import apply_fast_path, compile_network
from dsanet_mmdet.config import batch, components, datasets, parts
from dsanet_mmdet.config.flags import Flags
from dsanet_mmdet.config.schedule import fit_schedule
from dsanet_mmdet.data.report import describe_datasets
from dsanet_mmdet.data.seeding import build_seeded_loader
from dsanet_mmdet.data.transfer import collate_for_transfer
from dsanet_mmdet.errors import UserError, format_enumeration, format_truncated, translate_config_errors
from dsanet_mmdet.evaluation.operating_point import Thresholds
from dsanet_mmdet.evaluation.sample_metric import SampleMetric
from dsanet_mmdet.nested import get_type_name
from dsanet_mmdet.runs import weights
from dsanet_mmdet.runs.checkpoint import convert_to_primitives, read_checkpoint
from dsanet_mmdet.runs.config_files import format_config
from dsanet_mmdet.runs.run_directory import RunDirectory, resolve_checkpoint
from dsanet_mmdet.runtime.devices import resolve_precision
from dsanet_mmdet.runtime.process import register_stop_callback
from dsanet_mmdet.training import (  # noqa: F401  These register the types that the final config names.
    hooks,
    insight_hooks,
    optimizer,
    resuming,
    tiled_loops,
    val_loss,
    visualizing,
)
from dsanet_mmdet.training.checkpoint_hook import SafeCheckpointHook
from dsanet_mmdet.training.console import ConsoleFilter
from dsanet_mmdet.training.plan import Plan, plan_training
from dsanet_mmdet.training.timed_loop import DSATimedLoop


@RUNNERS.register_module()
class DSARunner(Runner):
    """Executes a `Plan`, without modifying its config. docs/training.md lists the settings that it adds."""

    plan: Plan
    _resume: bool
    _load_from: str | None
    _train_dataloader: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.console = ConsoleFilter()
        self.is_training = self.is_tuning = False
        self.classes: Sequence[str] = ()
        self.stored_thresholds: Thresholds | None = None  # Of a checkpoint under test
        with self.console.hide_details():
            super().__init__(*args, **kwargs)

    @classmethod
    def from_cfg(cls, cfg: Config) -> 'DSARunner':
        return cls.from_plan(plan_training(cfg, Flags()))

    @classmethod
    def from_plan(cls, plan: Plan) -> 'DSARunner':
        """Return a runner for `plan`, and log the plan's notes and warnings."""
        # mmengine logs the config three times, and tidying its text takes longer than building the model.
        runner = super().from_cfg(
            Config(plan.job.cfg.to_dict(), filename=plan.job.cfg.filename, format_python_code=False)
        )
        runner.plan, runner._resume = plan, plan.resumes
        runner._load_from = plan.checkpoint.source if plan.checkpoint else runner._load_from
        for note in plan.notes:
            runner.logger.info(note)
        for warning in plan.job.warnings:
            runner.logger.warning(warning)
        if plan.job.fitted:
            runner.logger.info(f'Fitted to the data: {format_enumeration(plan.job.fitted)}')
        return runner

    def train(self) -> nn.Module:
        self.is_training, self.is_tuning = True, not self._resume
        with ExitStack() as at_end:
            if self.rank == 0:
                at_end.enter_context(RunDirectory(self.work_dir).lock_directory())
            if not self.plan.overwrites:
                self.directory.refuse_if_taken(self._load_from if self._resume else None)
            for hook in (hook for hook in self.hooks if isinstance(hook, SafeCheckpointHook)):
                at_end.enter_context(register_stop_callback(at_end.callback(partial(hook.save_pending, self))))
            self._describe_batches()
            with translate_config_errors('train_dataloader'):
                loaders = [self.train_dataloader]
            with translate_config_errors('val_dataloader or val_evaluator'):
                loaders += [self.val_dataloader] if self.val_loop else []
            self._check_data('train', loaders)
            return super().train()

    def test(self) -> dict:
        with translate_config_errors('test_dataloader or test_evaluator'):
            loader = self.test_dataloader
        self._check_data('test', [loader])
        self.logger.info(f'Testing {self._load_from} on {get_device()} in {self.precision}')
        return super().test()

    def validate_start(self) -> dict:
        """Return the validation metrics of the initial weights."""
        self.is_tuning = True
        self.classes = self.val_dataloader.dataset.metainfo['classes']
        self._init_model_weights()
        return self.val()

    @cached_property
    def directory(self) -> RunDirectory:
        directory = RunDirectory(self.work_dir, self.plan.inputs)
        return directory if self.is_training else directory.get_test_directory(self.timestamp)

    @cached_property
    def portable_config(self) -> str:
        return format_config(Config(convert_to_primitives(self.cfg.to_dict(), without_directories=True)), is_tidy=False)

    @property
    def bare_model(self) -> Any:
        return _unwrap_model(self.model)

    def _describe_batches(self) -> None:
        size, recipe = batch.get_global_batch_size(self.cfg, self.world_size), batch.get_recipe_batch_size(self.cfg)
        self.logger.info(
            f'Training on {self.world_size} x {get_device()} in {self.precision}, with a global batch of {size} and '
            f'a learning rate of {self.cfg.optim_wrapper.get("optimizer", {}).get("lr")}. Log: {self.logger.log_file}'
        )
        if self.cfg.get('minutes'):
            self.logger.info(f'The schedule follows the clock, and ends after {self.cfg.minutes:g} minutes')
        if recipe not in (None, size):
            self.logger.warning(f'That learning rate is meant for a batch of {recipe}. --auto-scale-lr adapts it.')
        if (part_count := self.cfg.train_cfg.get('accumulation_steps', 1)) > 1:
            self.logger.info(f"Each device's batch goes through the model in {part_count} parts")

    def _check_data(self, loop: str, loaders: list[DataLoader]) -> None:
        """Log a description of the datasets of `loaders`, and compare their classes with the model's."""
        self.classes = classes = getattr(loaders[0].dataset, 'metainfo', {}).get('classes') or ()
        for head in datasets.find_class_heads(self.cfg) if datasets.get_configured_classes(self.cfg, loop) else ():
            if head['num_classes'] != len(classes):
                raise UserError(
                    f'{head.get("type", "The head")} has num_classes={head["num_classes"]}, but the data has '
                    f'{len(classes)} classes ({format_truncated(classes)}). '
                    f'Set num_classes={len(classes)}, or pass --data.'
                )
        for level, text in describe_datasets([loader.dataset for loader in loaders], classes) if self.rank == 0 else ():
            self.logger.log(level, text)

    @staticmethod
    def build_dataloader(dataloader: DataLoader | dict, *args: Any, **kwargs: Any) -> DataLoader:
        loader = Runner.build_dataloader(dataloader, *args, **kwargs)
        if loader is not dataloader:
            loader.collate_fn = partial(collate_for_transfer, loader.collate_fn)
        return loader

    def build_train_loop(self, loop: Any) -> Any:
        if not isinstance(loop, dict):
            return loop
        loader = self.build_dataloader(
            self._train_dataloader, self.seed, self._randomness_cfg.get('diff_rank_seed', False)
        )
        resumed = self.plan.checkpoint if self._resume and get_type_name(loop) in components.TRAIN_LOOPS else None
        completed_steps = resumed.content['meta'].get('iter', 0) if resumed else 0
        is_endless = get_type_name(loop) == components.ITER_LOOP
        self._train_dataloader = build_seeded_loader(loader, self.seed, self.rank, completed_steps, is_endless)
        return super().build_train_loop(loop)

    def build_val_loop(self, loop: Any) -> Any:
        return self._add_sample_metric(super().build_val_loop(loop), 'val')

    def build_test_loop(self, loop: Any) -> Any:
        return self._add_sample_metric(super().build_test_loop(loop), 'test')

    def _add_sample_metric(self, loop: Any, name: str) -> Any:
        """Add a `SampleMetric` to `loop` if no metric keeps the results that the thresholds and report need."""
        metrics = getattr(loop.evaluator, 'metrics', ())
        is_detector = self.cfg.get('default_scope') == 'mmdet' and datasets.find_class_heads(self.cfg)
        if not is_detector or not metrics or any(hasattr(metric, 'last') for metric in metrics):
            return loop
        if parts.packs_original_boxes(self.cfg, name):
            metrics.append(metric := SampleMetric())  # type: ignore[union-attr]
            metric.dataset_meta = loop.evaluator.dataset_meta
        else:
            self.logger.warning(
                f'The {name} pipeline does not end with LoadAnnotations and PackDetInputs, so no score threshold is '
                'chosen, and the report has only the figures.'
            )
        return loop

    def build_model(self, model: Any) -> nn.Module:
        if self.cfg.get('load_from') and 'init_cfg' in model.get('backbone', ()):  # Not to be fetched and replaced
            model = {**model, 'backbone': {**model['backbone'], 'init_cfg': None}}
        with translate_config_errors('model'):
            model = super().build_model(type(self.cfg.model)(model))
        self.precision = resolve_precision(self.cfg.precision, get_device())
        apply_fast_path(_unwrap_model(model), self.precision, get_device())
        return model

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        with self.console.hide_details(), translate_config_errors('optim_wrapper'):
            return super().build_optim_wrapper(optim_wrapper)

    def build_param_scheduler(self, scheduler: Any) -> Any:
        schedulers = [scheduler] if isinstance(scheduler, dict) and 'type' in scheduler else scheduler
        if isinstance(schedulers, list | tuple) and all(isinstance(entry, dict) for entry in schedulers):
            stretch = self.max_epochs / self.cfg.get('schedule_epochs', self.max_epochs)
            stretch = self.train_loop.stretch if isinstance(self.train_loop, DSATimedLoop) else stretch
            scheduler = fit_schedule(schedulers, stretch, len(self.train_dataloader), self.max_iters)
        elif self.cfg.get('minutes'):
            raise UserError('--minutes needs param_scheduler to be one list.')
        with translate_config_errors('param_scheduler'):
            return super().build_param_scheduler(scheduler)

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        return self.console.attach(super().build_logger(*args, **kwargs))

    def register_default_hooks(self, default_hooks: dict | None = None) -> None:
        with translate_config_errors('default_hooks'):
            super().register_default_hooks(default_hooks)

    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        if self.distributed and get_device() == 'cpu':  # mmengine would name a CUDA device.
            find_unused = self.cfg.get('find_unused_parameters', False)
            return MMDistributedDataParallel(model, broadcast_buffers=False, find_unused_parameters=find_unused)
        return super().wrap_model(model_wrapper_cfg, model)

    def _init_model_weights(self) -> None:
        if not self._resume:
            weights.initialize(self.bare_model)
            for value in self.model.state_dict().values():
                broadcast(value)

    def load_or_resume(self) -> None:
        super().load_or_resume()
        if self.is_training and self.rank == 0:
            name = Path(self.cfg.filename or self.timestamp).stem
            self.directory.begin(f'{name}.py', format_config(self.cfg), self._load_from if self._resume else None)

    def _maybe_compile(self, target: str) -> None:
        if target == 'train_step' and (options := self.cfg.get('compile')):
            compile_network(self.bare_model, **(options if isinstance(options, dict) else {}))

    def dump_config(self) -> None:
        """Do nothing. `load_or_resume` writes the config, once it is certain not to replace another run's."""

    def load_checkpoint(self, filename: str, *args: Any, **kwargs: Any) -> dict:
        checkpoint = self.plan.checkpoint or read_checkpoint(resolve_checkpoint(filename))
        self.plan = self.plan._replace(checkpoint=None)  # Frees its tensors.
        content, model, source = checkpoint.content, self.bare_model, checkpoint.source
        self.stored_thresholds = checkpoint.record.thresholds if checkpoint.record and not self.is_training else None
        known = checkpoint.classes or list(self.cfg.get('load_from_classes') or ())
        other_classes = bool(self.classes and known) and list(self.classes) != known
        if self.is_tuning:
            change = (known, self.classes) if other_classes else None
            model.load_state_dict(weights.adapt_state_dict(model, content['state_dict'], source, change))
        elif other_classes:
            raise UserError(
                f'{source} is for other classes ({format_truncated(known)}) than this config and data '
                f'({format_truncated(self.classes)}). Pass the --data that it was trained on.'
            )
        else:
            weights.load_strict(model, content['state_dict'], source, new_layers_allowed=not self.is_training)
        if self.is_training and self._resume:
            resuming.refuse_unless_resumable(checkpoint, self)
            resuming.fit_training_state(content, source, self)
        # EMAHook copies these weights or, on resuming, swaps them for the unaveraged ones.
        content['state_dict'] = copy.deepcopy(model.state_dict())
        self.call_hook('after_load_checkpoint', checkpoint=content)
        model.load_state_dict(content['state_dict'])
        self._has_loaded = True
        return content


def _unwrap_model(model: nn.Module) -> nn.Module:
    while is_model_wrapper(model) or isinstance(model, BaseTTAModel):
        model = model.module  # type: ignore[assignment]
    return model
