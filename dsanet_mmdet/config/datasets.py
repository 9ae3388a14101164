"""Sets the data files of a config, and keeps the classes of its datasets and heads consistent."""

import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path

from mmdet.datasets import CocoDataset
from mmengine.config import Config

from dsanet_mmdet.config.parts import LOOPS, find_datasets, find_metrics
from dsanet_mmdet.data.splits import SplitPaths
from dsanet_mmdet.errors import UserError, format_truncated, suggest_nearest
from dsanet_mmdet.evaluation.metric import KINDS, CheckedCocoMetric
from dsanet_mmdet.nested import get_type_name, iter_sections

COCO, CLASS_DIRECTORIES = DATASET_TYPES = ('CheckedCocoDataset', 'ClassFolderDataset')
HEADS_WITH_FIXED_CLASSES = ('rpn_head', 'semantic_head')


def use_data(cfg: Config, splits: Mapping[str, SplitPaths]) -> None:
    """Set the files of `splits` in `cfg`, and substitute our dataset and metric where their arguments allow it."""
    for dataset in find_datasets(cfg, of_type=('CocoDataset',)):
        is_plain = not any(dataset.get(name) for name in ('backend_args', 'proposal_file', 'return_classes'))
        if is_plain and 'seg' not in dataset.get('data_prefix', ()):
            dataset['type'] = COCO
    arguments = {'type', '_scope_', *inspect.signature(CheckedCocoMetric).parameters}
    for metric in find_metrics(cfg):
        if get_type_name(metric) == 'CocoMetric' and metric.get('ann_file') and not metric.get('backend_args'):
            kinds = metric.get('metric', 'bbox')
            if arguments >= metric.keys() and set(KINDS) >= ({kinds} if isinstance(kinds, str) else set(kinds)):
                metric['type'] = CheckedCocoMetric.__name__
    for loop in LOOPS:
        if (paths := splits.get('train' if loop == 'train' else 'val')) and cfg.get(f'{loop}_dataloader'):
            if paths.is_class_directories != (cfg.get('default_scope') == 'mmpretrain'):
                raise UserError(
                    f'A detector needs boxes, and a classifier class directories. {paths.images} is the other.'
                )
            (_use_class_directories if paths.is_class_directories else _use_coco_file)(cfg, loop, paths)
        files = [str(split_paths.annotations) for split_paths in list_coco_files(cfg, loop)]
        scoring = [metric for metric in find_metrics(cfg, loop) if get_type_name(metric) == CheckedCocoMetric.__name__]
        for metric in scoring if len(set(files)) > 1 else ():
            if isinstance(metric['ann_file'], str) and str(Path(metric['ann_file'])) in files:
                # One metric scores the union of the sets. Of several, each scores its own.
                metric['ann_file'] = files if len(scoring) == 1 else [metric['ann_file']]


def list_coco_files(cfg: Config, loop: str) -> list[SplitPaths]:
    """Return the annotation file and image directory of each COCO dataset of `loop` in `cfg`."""
    roots = ((Path(dataset.get('data_root') or ''), dataset) for dataset in find_datasets(cfg, loop, of_type=(COCO,)))
    return [
        SplitPaths(root / settings['ann_file'], root / settings.get('data_prefix', {}).get('img', ''))
        for root, settings in roots
    ]


def get_configured_classes(cfg: Config, loop: str) -> Sequence[str] | None:
    """Return the classes of our dataset in `loop` of `cfg`, or None. A string is the name of a file of classes."""
    for dataset in find_datasets(cfg, loop, of_type=DATASET_TYPES):
        return _get_dataset_classes(dataset) or (
            CocoDataset.METAINFO['classes'] if get_type_name(dataset) == COCO else None
        )
    return None


def set_classes(cfg: Config, classes: Sequence[str]) -> None:
    """Set `classes` in the datasets of `cfg`, and `num_classes` in its heads."""
    _set_dataset_classes(cfg, classes)
    for head in find_class_heads(cfg):
        head['num_classes'] = len(classes)
    for section in [*find_class_heads(cfg), *find_metrics(cfg)]:
        if isinstance(section.get('topk'), list | tuple):  # There is no top 5 of three classes.
            section['topk'] = tuple(k for k in section['topk'] if k <= len(classes))


def share_training_classes(cfg: Config) -> None:
    """Give every dataset of `cfg` the training classes in their order, so that label indices agree."""
    if (classes := get_configured_classes(cfg, 'train')) is None:
        return
    for named in map(_get_dataset_classes, find_datasets(cfg, of_type=DATASET_TYPES)):
        if str not in (type(named), type(classes)) and (unknown := [name for name in named if name not in classes]):
            listed = format_truncated(f'{name!r} (nearest: {suggest_nearest(name, classes)!r})' for name in unknown)
            raise UserError(f'A dataset has classes that the first in training lacks: {listed}. Use the same names.')
    _set_dataset_classes(cfg, classes)


def find_class_heads(cfg: Config) -> list[dict]:
    """Return the sections of `cfg` whose `num_classes` must equal the number of dataset classes."""
    others = [
        section[name] for section in iter_sections(cfg.model) for name in HEADS_WITH_FIXED_CLASSES if name in section
    ]
    heads = [
        section for section in iter_sections([cfg.model, cfg.get('data_preprocessor')]) if 'num_classes' in section
    ]
    return [head for head in heads if not any(head is other for other in others)]


def _use_coco_file(cfg: Config, loop: str, paths: SplitPaths) -> None:
    if len(matches := find_datasets(cfg, loop, of_type=(COCO,))) != 1:
        raise UserError(f'The data flags need one COCO dataset in {loop}_dataloader, and it has {len(matches)}.')
    matches[0].update(data_root='', ann_file=str(paths.annotations))
    matches[0]['data_prefix'] = dict(img=str(paths.images))
    for metric in find_metrics(cfg, loop):
        metric.update({'ann_file': str(paths.annotations)} if 'ann_file' in metric else {})


def _use_class_directories(cfg: Config, loop: str, paths: SplitPaths) -> None:
    steps = list(next(dataset['pipeline'] for dataset in find_datasets(cfg, loop) if 'pipeline' in dataset))
    if get_type_name(steps[0]) not in ('LoadImageFromFile', 'LoadCheckedImage'):  # CIFAR's come decoded, in RGB.
        steps[:0] = [None, dict(type='Resize', scale=(32, 32), interpolation='area')]
        cfg.data_preprocessor.to_rgb = True
    settings = dict(data_root=str(paths.images), pipeline=[dict(type='mmdet.LoadCheckedImage'), *steps[1:]])
    cfg[f'{loop}_dataloader'].dataset = dict(type=CLASS_DIRECTORIES, test_mode=loop != 'train', **settings)


def _get_dataset_classes(dataset: dict) -> Sequence[str]:
    return (dataset.get('metainfo') or {}).get('classes') or ()


def _set_dataset_classes(cfg: Config, classes: Sequence[str]) -> None:
    named = classes if isinstance(classes, str) else tuple(classes)
    for dataset in find_datasets(cfg, of_type=DATASET_TYPES):
        if _get_dataset_classes(dataset) or named != CocoDataset.METAINFO['classes']:
            dataset['metainfo'] = {**(dataset.get('metainfo') or {}), 'classes': named}
