"""The one step to the final config. A value is fitted only where the config says 'auto'."""

import copy
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from mmdet.engine.hooks.utils import trigger_visualization_hook
from mmengine.config import Config
from mmengine.registry import RUNNERS

from dsanet_mmdet.config import backbones, batch, components, datasets, limits, parts, schedule, sizes, stages
from dsanet_mmdet.config.facts import DataFacts
from dsanet_mmdet.config.flags import Flags
from dsanet_mmdet.data.geometry import compute_zooms
from dsanet_mmdet.data.preprocessing import PreprocessingConfig, find_resize_step
from dsanet_mmdet.errors import UserError, format_truncated
from dsanet_mmdet.models.candidates import allow_detections
from dsanet_mmdet.nested import get_type_name, iter_sections
from dsanet_mmdet.runs.checkpoint import Checkpoint
from dsanet_mmdet.runs.record import ModelRecord
from dsanet_mmdet.runs.run_directory import RESULTS
from dsanet_mmdet.runtime.devices import Devices

CROPS_PER_TILE = 2  # Along each side
OBJECT_SIZE_QUANTILE = 0.98


class ResolvedConfig(NamedTuple):
    cfg: Config
    fitted: list[str]  # What was fitted to the data, in words
    warnings: list[str]


def get_work_dir(config: Config, flags: Flags) -> str:
    """Return the run directory: `flags.work_dir`, or else that of `config`, or else one named after its file."""
    return flags.work_dir or config.get('work_dir') or str(Path('work_dirs', Path(config.filename or 'run').stem))


def resolve_paths(config: Config, flags: Flags) -> Config:
    """Return a copy of `config` with the run directory, launcher and data files of `flags`."""
    cfg = copy.deepcopy(config)
    cfg.update(work_dir=get_work_dir(config, flags), launcher=flags.launcher or cfg.get('launcher', 'none'))
    datasets.use_data(cfg, flags.splits)
    return cfg


def relocate_config(stored: Config, directory: Path, devices: Devices) -> Config:
    """Return a run's `stored` config, adapted to its current `directory` and to `devices`."""
    cfg, old = copy.deepcopy(stored), Path(stored.work_dir)
    for section in iter_sections([parts.find_datasets(cfg), parts.find_metrics(cfg)]):
        for key in {'ann_file', 'img'}.intersection(section):
            if isinstance(section[key], str) and old.is_absolute() and Path(section[key]).is_relative_to(old):
                section[key] = str(directory / Path(section[key]).relative_to(old))
    cfg.update(
        work_dir=str(directory), precision='fp32' if cfg.get('precision') == 'fp32' else devices.fastest_precision
    )
    return cfg


def resolve_defaults(config: Config) -> Config:
    """Return the final form of `config` for one CPU and no particular data."""
    return resolve_training_config(resolve_paths(config, Flags()), Flags(), DataFacts(), Devices()).cfg


def resolve_training_config(
    config: Config, flags: Flags, data: DataFacts, devices: Devices, resumed: Checkpoint | None = None
) -> ResolvedConfig:
    """Return the final training config. `config` comes from `resolve_paths`, and is not modified."""
    job = ResolvedConfig(cfg := _resolve_devices(config, flags, devices), [], [])
    if 'train' in flags.splits:
        datasets.set_classes(cfg, data.classes)
        cfg.update({} if 'val' in flags.splits else dict(val_cfg=None, val_dataloader=None, val_evaluator=None))
        cfg.update({'held_out': list(data.held_out)} if data.held_out or 'held_out' in cfg else {})
    datasets.share_training_classes(cfg)
    if flags.backbone:
        backbones.use_timm(cfg, flags.backbone)
    if flags.image_size:
        sizes.force_scale(cfg, flags.image_size)
    record = resumed.record if resumed else None
    _resolve_scale(job, data, record)
    _apply_preprocessing(job, record.viewing if record else _derive_preprocessing(job, data), data)
    _resolve_detection_limit(job, flags, data)
    if _can_fit_to_data(cfg, data) and not resumed:
        limits.refuse_if_all_too_small(cfg, data)
    if cfg.get('train_cfg'):
        _resolve_stop_conditions(cfg, flags)
        _resolve_epochs(job, flags.epochs, data, resumed)
        # A stored config has each device's share, which another number of devices must divide anew.
        earlier = resumed.conditions if resumed and resumed.content['meta'].get('devices') != devices.number else {}
        batch_size = flags.batch_size or earlier.get('the global batch')
        batch.resolve_batch_size(cfg, devices.number, batch_size, flags.auto_scale_lr or bool(flags.batch_size))
    if flags.pretrained:
        backbones.use_weights(cfg, flags.pretrained)
    chosen = {'compile': flags.compile or None, 'accumulate': flags.accumulate, 'randomness.seed': flags.seed}
    cfg.merge_from_dict({key: value for key, value in chosen.items() if value is not None})
    # Resuming is no part of the recipe, and with it mmengine's `load_from` names the checkpoint to resume from.
    cfg.update(resume=False, load_from=None if cfg.get('resume') else cfg.get('load_from'))
    if _uses_our_runner(cfg):
        components.substitute_for_training(cfg, devices.kind)
    return job


def resolve_test_config(
    config: Config, flags: Flags, data: DataFacts, devices: Devices, tested: Checkpoint
) -> ResolvedConfig:
    """Return the final config to test the checkpoint `tested`. `config` comes from `resolve_paths`."""
    job = ResolvedConfig(cfg := _resolve_devices(config, flags, devices), [], [])
    _use_checkpoint_classes(tested, cfg, flags, data)
    _resolve_scale(job, data, record := tested.record)
    configured, trained = (
        sizes.list_scales(parts.find_steps(cfg, 'test')),
        sizes.list_scales(record and record.test_pipeline),
    )
    if configured and trained and configured != trained and not flags.image_size:
        job.warnings.append(
            f'This config resizes within {configured[0]}, and the checkpoint was trained for {trained[0]}.'
        )
    preprocessing = record.viewing if record else PreprocessingConfig()
    _apply_preprocessing(
        job, preprocessing.apply_overrides(parts.find_steps(cfg, 'test'), flags.image_size, flags.tile), data
    )
    _resolve_detection_limit(job, flags, data)
    for metric in parts.find_metrics(cfg, 'test'):
        if get_type_name(metric) == 'CheckedCocoMetric' and not metric.get('outfile_prefix'):
            metric['outfile_prefix'] = str(Path(cfg.work_dir, RESULTS))
    cfg.test_dataloader.update({'batch_size': flags.batch_size} if flags.batch_size else {})
    cfg.update(resume=False, load_from=tested.source)
    if flags.show or flags.show_dir:
        trigger_visualization_hook(cfg, flags)
        hook = cfg.default_hooks.visualization
        if record and record.thresholds and get_type_name(hook) == 'DetVisualizationHook' and 'score_thr' not in hook:
            hook.update(type='ThresholdVisualizationHook', thresholds=record.thresholds.by_class)
    if flags.tta:
        _enable_tta(cfg)
    if _uses_our_runner(cfg):
        components.substitute_for_testing(cfg)
    return job


def _uses_our_runner(cfg: Config) -> bool:
    """Return whether `runner_type` is `DSARunner` or a subclass."""
    return cfg.runner_type == 'DSARunner' or hasattr(RUNNERS.get(cfg.runner_type), 'from_plan')


def _resolve_devices(config: Config, flags: Flags, devices: Devices) -> Config:
    cfg = copy.deepcopy(config)
    imports = (cfg.get('custom_imports') or {}).get('imports', [])
    imports = dict.fromkeys([*([imports] if isinstance(imports, str) else imports), 'dsanet_mmdet'])
    cfg.merge_from_dict({'custom_imports.imports': list(imports)})
    cfg.runner_type = 'DSARunner' if cfg.get('runner_type', 'Runner') == 'Runner' else cfg.runner_type
    if (on_gpu := cfg.pop('auto_defaults_on_gpu', None)) and devices.kind == 'cuda':
        cfg.auto_defaults.update(on_gpu)
    precision = flags.precision or cfg.get('precision', 'auto')
    cfg.precision = devices.fastest_precision if precision == 'auto' else precision
    for loader in filter(None, (cfg.get(f'{loop}_dataloader') for loop in parts.LOOPS)):
        loader['num_workers'] = min(loader.get('num_workers', 0), devices.cores_per_process)
        loader['persistent_workers'] = loader.get('persistent_workers', False) and loader['num_workers'] > 0
        loader.setdefault('pin_memory', devices.kind == 'cuda')
    return cfg


def _use_checkpoint_classes(tested: Checkpoint, cfg: Config, flags: Flags, data: DataFacts) -> None:
    """Give `cfg` the classes of the checkpoint `tested`, in the order of its labels."""
    known = tested.classes
    if known and 'train' in flags.splits and (unknown := [name for name in data.classes if name not in known]):
        raise UserError(
            f'{tested.source} is for other classes ({format_truncated(known)}), and does not know '
            f'{format_truncated(unknown)}. Test it on its own data, or pass --val-ann and --val-images alone to score '
            'the classes in common.'
        )
    if flags.splits or (known and sorted(known) == sorted(datasets.get_configured_classes(cfg, 'test') or ())):
        datasets.set_classes(cfg, known or data.classes)
    datasets.share_training_classes(cfg)


def _resolve_scale(job: ResolvedConfig, data: DataFacts, record: ModelRecord | None) -> None:
    """Replace scale='auto' with the scale of `record`, or else of the other steps, or else one fitted to `data`."""
    cfg = job.cfg
    if not any(step.get('scale') == 'auto' for step in parts.find_steps(cfg)):
        return
    default = _get_auto_default(cfg, 'scale')
    if step := find_resize_step(record.test_pipeline if record else None):
        fit = sizes.Fit(tuple(step['scale']), step.get('zoom_range'))
    elif (stated := sizes.list_scales(parts.find_steps(cfg))) or not _can_fit_to_data(cfg, data):
        fit = sizes.Fit(stated[0] if stated else tuple(default))
    else:
        fit = sizes.fit_scale(default, data, sizes.can_tile(cfg), cfg.auto_defaults.get('least_long_side'))
        job.fitted.append('images within {}x{}'.format(*fit.scale) + (', in tiles' if fit.zoom_range else ''))
    sizes.apply_fit(cfg, fit, max(default))


def _derive_preprocessing(job: ResolvedConfig, data: DataFacts) -> PreprocessingConfig:
    """Return the preprocessing that the config states, with the remaining values measured on `data`."""
    preprocessing, steps = PreprocessingConfig(data.pixel_range), parts.find_steps(job.cfg, 'train')
    if len(data.box_sizes) and (step := find_resize_step(parts.find_steps(job.cfg, 'test'))):
        sides = data.box_sizes.max(1) * data.compute_box_zooms(step['scale'], step.get('zoom_range'))
        zooms = compute_zooms(step['scale'], data.image_sizes, step.get('zoom_range'))
        largest = round(float(np.quantile(sides, OBJECT_SIZE_QUANTILE)))
        preprocessing = replace(preprocessing, largest_object=largest, least_zoom=round(float(zooms.min()), 4))
    for crop in (step for step in steps if get_type_name(step) == 'RandomTile'):
        preprocessing = replace(preprocessing, tile=(CROPS_PER_TILE * crop['side'],) * 2)
    stated = job.cfg.get('viewing') or {}
    if preprocessing.pixel_range and 'pixel_range' not in stated:
        job.fitted.append('pixel values from {} to {}'.format(*preprocessing.pixel_range))
    # A run's stored config may be given other data, and only the range of values is a choice.
    return replace(preprocessing, **{name: stated[name] for name in ('pixel_range', 'tile') if stated.get(name)})


def _apply_preprocessing(job: ResolvedConfig, preprocessing: PreprocessingConfig, data: DataFacts) -> None:
    cfg = job.cfg
    cfg.viewing = {name: value for name, value in asdict(preprocessing).items() if value is not None}
    for dataset in datasets.find_datasets(cfg, of_type=(datasets.COCO,)) if preprocessing.pixel_range else ():
        dataset['pixel_range'] = preprocessing.pixel_range
    if (step := find_resize_step(parts.find_steps(cfg, 'test'))) and (
        largest := [split.files.sizes for split in data.val if len(split)]
    ):
        zooms = compute_zooms(step['scale'], image_sizes := np.concatenate(largest), step.get('zoom_range'))
        job.warnings.extend(filter(None, [preprocessing.check_downscaling(image_sizes[zooms.argmin()], zooms.min())]))


def _resolve_detection_limit(job: ResolvedConfig, flags: Flags, data: DataFacts) -> None:
    stated = flags.max_detections or job.cfg.get('max_detections', 'auto')
    if limit := limits.compute_detection_limit(data) if stated == 'auto' else stated:
        limits.set_limit(job.cfg, limit, at_least=stated == 'auto')
        job.fitted.extend([f'up to {limit:,} detections an image'] if stated == 'auto' else [])


def _resolve_stop_conditions(cfg: Config, flags: Flags) -> None:
    if flags.minutes or (flags.epochs and cfg.get('minutes')):
        cfg.minutes = flags.minutes
    if flags.patience:
        cfg.patience = flags.patience
    if (cfg.get('minutes') or cfg.get('patience')) and 'max_epochs' not in cfg.train_cfg:
        raise UserError('--minutes and --patience need a config that trains by epoch.')
    if cfg.get('patience') and not cfg.get('val_dataloader'):
        raise UserError('--patience needs validation data. Pass --data DIR, or --val-ann and --val-images.')
    if cfg.get('patience'):
        cfg.train_cfg.val_interval = min(cfg.train_cfg.get('val_interval', 1), cfg.patience)


def _resolve_epochs(job: ResolvedConfig, requested: int | None, data: DataFacts, resumed: Checkpoint | None) -> None:
    """Set `max_epochs` to `requested`, or fit it to `data`. `schedule_epochs` keeps the schedule's original length."""
    cfg, stated = job.cfg, job.cfg.train_cfg.get('max_epochs')
    if requested and stated is None:
        raise UserError('--epochs needs a config that trains by epoch. Set train_cfg.max_iters with --cfg-options.')
    if stated == 'auto':
        stated = _get_auto_default(cfg, 'max_epochs')
        if resumed and not requested:
            requested = resumed.content.get('message_hub', {}).get('runtime_info', {}).get('max_epochs')
        if not requested and not cfg.get('minutes') and _can_fit_to_data(cfg, data):
            job.fitted.insert(
                0, f'{(requested := schedule.fit_epoch_count(stated, sizes.count_effective_images(cfg, data)))} epochs'
            )
        requested = requested or stated
    if requested:
        cfg.schedule_epochs, cfg.train_cfg.max_epochs = cfg.get('schedule_epochs', stated), requested
        stages.stretch_stages(cfg, stated, requested)


def _get_auto_default(cfg: Config, name: str) -> Any:
    if name not in (cfg.get('auto_defaults') or {}):
        raise UserError(f"{name}='auto' needs a value to start from. Add auto_defaults = dict({name}=...).")
    return cfg.auto_defaults[name]


def _can_fit_to_data(cfg: Config, data: DataFacts) -> bool:
    return cfg.get('fit_to_data', True) not in (None, False) and len(data.box_sizes) > 0


def _enable_tta(cfg: Config) -> None:
    """Use the `tta_model` and `tta_pipeline` of `cfg`, or by default a horizontal flip."""
    if cfg.viewing.get('tile'):
        raise UserError('--tta does not work on tiles. Add --tile off.')
    dataset = next(dataset for dataset in parts.find_datasets(cfg, 'test') if 'pipeline' in dataset)
    *steps, pack = dataset['pipeline']
    pack = {**pack, 'meta_keys': (*pack['meta_keys'], 'flip', 'flip_direction')}
    flips = [dict(type='RandomFlip', prob=prob) for prob in (1.0, 0.0)]
    dataset['pipeline'] = cfg.get('tta_pipeline') or [*steps, dict(type='TestTimeAug', transforms=[flips, [pack]])]
    merge = dict(type='DetTTAModel', tta_cfg=dict(nms=dict(type='nms', iou_threshold=0.5), max_per_img=100))
    limit = max(
        (
            section.get('max_per_img', 0)
            for section in iter_sections(cfg.model.get('test_cfg'))
            if 'score_thr' in section
        ),
        default=0,
    )
    cfg.model = dict(cfg.get('tta_model') or merge, module=cfg.model)
    allow_detections(cfg.model.tta_cfg, limit, at_least=True)
