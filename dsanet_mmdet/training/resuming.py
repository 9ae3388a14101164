"""The state that a run saves, and how it is resumed."""

import copy
import warnings
from typing import TYPE_CHECKING, Any

import mmengine
from mmengine.runner import EpochBasedTrainLoop, weights_to_cpu

from dsanet_mmdet.config import batch, parts, sizes
from dsanet_mmdet.data.dataset import unwrap_datasets
from dsanet_mmdet.data.preprocessing import PreprocessingConfig
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.runs.checkpoint import Checkpoint, convert_to_primitives
from dsanet_mmdet.runs.record import ModelRecord

if TYPE_CHECKING:
    from dsanet_mmdet.training.runner import DSARunner


def collect_resume_conditions(runner: 'DSARunner') -> dict[str, Any]:
    """Return the settings of `runner` that must not change on resuming. The keys are part of the format."""
    bases = unwrap_datasets(runner.train_dataloader.dataset)
    return {
        'the training data': ' '.join(getattr(base, 'summary', f'{len(base):,} samples') for base in bases),
        'the global batch': batch.get_global_batch_size(runner.cfg, runner.world_size),
        'the size of the training images': repr(sizes.list_scales(parts.find_steps(runner.cfg, 'train'))),
        'iterations an epoch': len(runner.train_dataloader),
    }


def build_model_record(runner: 'DSARunner') -> ModelRecord:
    """Return the record of the model that `runner` trains, without thresholds."""
    cfg, dataset = runner.cfg, runner.train_dataloader.dataset
    classes = tuple(runner.classes)
    pipelines = (source['pipeline'] for source in parts.find_datasets(cfg, 'test', 'val') if 'pipeline' in source)
    return ModelRecord(
        classes=classes,
        category_ids=tuple(getattr(unwrap_datasets(dataset)[0], 'cat_ids', None) or range(len(classes))),
        scope=cfg.get('default_scope'),
        model=convert_to_primitives(
            {'data_preprocessor': cfg.get('data_preprocessor'), **cfg.model}, without_directories=True
        ),
        test_pipeline=convert_to_primitives(next(pipelines, None), without_directories=True),
        viewing=PreprocessingConfig(**cfg.viewing),
        held_out=tuple(cfg.get('held_out') or ()),
    )


def capture_state(runner: 'DSARunner', meta: dict, optimizer: bool, schedulers: bool) -> dict:
    """Return a copy of the state of `runner` in mmengine's layout, with `meta`.

    `optimizer` and `schedulers` include those states. The logged history is only in scalars.json.
    """
    info = {key: value for key, value in runner.message_hub.runtime_info.items() if key != 'cfg'}
    meta = {**meta, 'cfg': runner.portable_config, 'seed': runner.seed, 'experiment_name': runner.experiment_name}
    meta |= {'mmengine_version': mmengine.__version__, 'devices': runner.world_size}
    meta |= {'dataset_meta': info.get('dataset_meta', {})}
    hub = {'log_scalars': {}, 'runtime_info': info, 'resumed_keys': dict.fromkeys(info, True)}
    content = {'meta': meta, 'message_hub': hub, 'state_dict': runner.bare_model.state_dict()}
    content |= {'optimizer': runner.optim_wrapper.state_dict()} if optimizer else {}
    if schedulers and runner.param_schedulers:
        content['param_schedulers'] = mmengine.apply_to(
            runner.param_schedulers, lambda item: hasattr(item, 'state_dict'), lambda item: item.state_dict()
        )
    runner.call_hook('before_save_checkpoint', checkpoint=content)
    return {
        key: copy.deepcopy(weights_to_cpu(value))
        if key.endswith('state_dict')
        else convert_to_primitives(value, without_directories=True)
        for key, value in content.items()
    }


def refuse_unless_resumable(checkpoint: Checkpoint, runner: 'DSARunner') -> None:
    """Raise an error if `checkpoint` has no optimizer state, or its conditions differ from those of `runner`."""
    if 'optimizer' not in checkpoint.content or 'message_hub' not in checkpoint.content:
        raise UserError(
            f'{checkpoint.source} has no optimizer state, so it cannot be resumed. Resume from an epoch_N.pth, or '
            'start a new run from these weights with --cfg-options load_from=FILE.'
        )
    then, now = dict(checkpoint.conditions), collect_resume_conditions(runner)
    if checkpoint.record:
        pipelines = checkpoint.record.test_pipeline, build_model_record(runner).test_pipeline
        then['the image size'], now['the image size'] = map(sizes.list_scales, pipelines)
    if changes := [f'{name} was {old}, and is now {now[name]}' for name, old in then.items() if now[name] != old]:
        raise UserError(
            f'{checkpoint.source} cannot be resumed with other settings: {"; ".join(changes)}. Restore them (to save '
            'memory, add --accumulate N), or start a new run from these weights with --cfg-options load_from=FILE.'
        )


def fit_training_state(content: dict, source: str, runner: 'DSARunner') -> None:
    """Give the checkpoint `content` the learning rates of `runner`, so that new epochs or rates take effect."""
    epoch_length, done = len(runner.train_dataloader), content['meta']['iter']
    if isinstance(runner.train_loop, EpochBasedTrainLoop):  # Saved by iteration, an epoch's end still has its number.
        content['meta']['epoch'] = done // epoch_length
    schedulers = runner.param_schedulers or []
    if isinstance(schedulers, dict) or any(getattr(scheduler, 'need_val_args', False) for scheduler in schedulers):
        return  # Their state depends on past evaluations, and only the checkpoint has it.
    saved_groups, groups = content['optimizer']['param_groups'], runner.optim_wrapper.optimizer.param_groups
    if [len(group['params']) for group in saved_groups] != [len(group['params']) for group in groups]:
        raise UserError(
            f'{source} was trained with another optim_wrapper. Resume with the config in its run directory.'
        )
    with warnings.catch_warnings():
        warnings.simplefilter('ignore', UserWarning)  # The schedulers expect optimizer steps in between.
        for step in range(1, done + 1) if not runner.cfg.get('minutes') else ():  # A timed loop steps them itself.
            for scheduler in sorted(schedulers, key=lambda scheduler: scheduler.by_epoch):  # As a run steps them
                if not scheduler.by_epoch or step % epoch_length == 0:
                    scheduler.step()
    content.pop('param_schedulers', None)
    content['optimizer'].pop('base_param_settings', None)
    for saved, group in zip(saved_groups, groups, strict=True):
        saved.update({name: value for name, value in group.items() if name != 'params'})
