"""Reads the inputs of the final config from the disk and the environment, and resolves it."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mmengine.config import Config
from mmengine.dist import sync_random_seed

from dsanet_mmdet.config import resolve
from dsanet_mmdet.config.datasets import list_coco_files
from dsanet_mmdet.config.facts import DataFacts
from dsanet_mmdet.config.flags import Flags
from dsanet_mmdet.data.reader import Split, read_annotations, read_classes, read_split
from dsanet_mmdet.data.sets import Data, open_data
from dsanet_mmdet.data.splits import SplitPaths
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.runs.checkpoint import Checkpoint, read_checkpoint
from dsanet_mmdet.runs.config_files import load_config
from dsanet_mmdet.runs.run_directory import RunDirectory, resolve_checkpoint
from dsanet_mmdet.runtime.devices import Devices, join_process_group


class Plan(NamedTuple):
    job: resolve.ResolvedConfig
    notes: list[str]  # On the data
    inputs: list[str]  # Files that the job must leave alone
    checkpoint: Checkpoint | None = None  # To test, or to resume from
    resumes: bool = False
    overwrites: bool = False


def plan_training(config: Config, flags: Flags, opened: Data | None = None, claims_directory: bool = False) -> Plan:
    """Resolve the weights, the run directory, the data and the devices once, and return them with the final config.

    Args:
        opened: The data of `flags`, if the caller has already opened it.
        claims_directory: Refuse a run directory that holds another run now, and not only when training starts.
    """
    pretrained = flags.pretrained and resolve_checkpoint(flags.pretrained)
    weights = config.model.get('backbone', {}).get('init_cfg')
    weights = pretrained or (weights.get('checkpoint') if isinstance(weights, dict) else None)
    sources = (not config.get('resume') and config.get('load_from'), weights)
    inputs = [resolve_checkpoint(source) for source in sources if source]
    directory = RunDirectory(Path(resolve.get_work_dir(config, flags)).absolute(), inputs)
    resumed = _read_resumed_checkpoint(config, flags, directory)
    inputs += [config.filename] if config.filename and not resumed else []
    if claims_directory and not flags.overwrite:
        directory.refuse_if_taken(resumed.source if resumed else None)

    # Before the processes join, since a first check of the data can outlast their timeout.
    opened = opened or open_data(flags.data)
    splits = {name: _store_annotations(name, paths, directory) for name, paths in opened.splits.items()}
    flags = replace(flags, splits=splits, work_dir=str(directory.path), pretrained=pretrained)
    data = collect_training_facts(cfg := resolve.resolve_paths(config, flags), opened)
    devices = _join_devices(cfg)
    earlier = resumed.content['meta'].get('seed') if resumed else None
    seeds = (earlier, flags.seed, (cfg.get('randomness') or {}).get('seed'), sync_random_seed())
    flags = replace(flags, seed=next(seed for seed in seeds if seed is not None))
    job = resolve.resolve_training_config(cfg, flags, data, devices, resumed)
    return Plan(job, opened.notes, inputs, resumed, resumes=resumed is not None, overwrites=flags.overwrite)


def plan_testing(config: Config, flags: Flags, source: str | Checkpoint) -> Plan:
    """Return the final config and inputs to test the checkpoint `source` with `config` and `flags`."""
    tested = source if isinstance(source, Checkpoint) else read_checkpoint(resolve_checkpoint(source))
    opened = open_data(
        flags.data, needs_training=False, held_out_before=tested.record.held_out if tested.record else ()
    )
    if opened.splits and 'val' not in opened.splits:
        raise UserError('Testing needs --val-ann and --val-images, or --data.')
    flags = replace(flags, splits=opened.splits)
    cfg, named = resolve.resolve_paths(config, flags), opened.splits.get('train') or opened.splits.get('val')
    data = DataFacts(read_classes(named) if named else (), val=_read_splits(cfg, 'test'))
    job = resolve.resolve_test_config(cfg, flags, data, _join_devices(cfg), tested)
    return Plan(job, opened.notes, [tested.source], tested)


def load_stored_config(directory: RunDirectory) -> Config:
    """Return the config of the run in `directory`, adapted to its current path and to this machine."""
    return resolve.relocate_config(
        load_config(directory.find_config_file()), directory.path.absolute(), Devices.find('none')
    )


def collect_training_facts(cfg: Config, opened: Data) -> DataFacts:
    """Return the statistics of the datasets in `cfg`, with the classes of the `opened` data flags."""
    classes = read_classes(opened.splits['train']) if 'train' in opened.splits else ()
    val = _read_splits(cfg, 'val') if 'val' in opened.splits or 'train' not in opened.splits else []
    return DataFacts(classes, _read_splits(cfg, 'train'), val, opened.held_out)


def _read_resumed_checkpoint(config: Config, flags: Flags, directory: RunDirectory) -> Checkpoint | None:
    source = flags.resume or (config.get('resume') and (config.get('load_from') or 'auto'))
    if source == 'auto' and not (source := directory.find_latest_checkpoint()):
        # Scripts for pre-emptible machines always pass --resume.
        print(f'{directory.path} has no checkpoint to resume from, so the run starts at the beginning.')
    elif source and Path(source).is_dir():
        source = RunDirectory(source).find_latest_checkpoint() or source
    return read_checkpoint(source) if source else None


def _read_splits(cfg: Config, loop: str) -> list[Split]:
    """Return the COCO splits of `loop` in `cfg`. A missing file is reported later, if its dataset is built."""
    return [read_split(*paths) for paths in list_coco_files(cfg, loop) if paths.exist]


def _store_annotations(split: str, paths: SplitPaths, directory: RunDirectory) -> SplitPaths:
    is_ours = paths.annotations.is_file() and read_annotations(paths.annotations).title
    return paths._replace(annotations=directory.store_labels(split, paths.annotations)) if is_ours else paths


def _join_devices(cfg: Config) -> Devices:
    devices = Devices.find(cfg.launcher)
    join_process_group(cfg.launcher, (cfg.get('env_cfg') or {}).get('dist_cfg', {}))
    return devices
