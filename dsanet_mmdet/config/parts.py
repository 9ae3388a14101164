"""Finds the datasets, pipeline steps and metrics in a config."""

from typing import Any

from dsanet_mmdet.nested import get_type_name

LOOPS = ('train', 'val', 'test')


def find_datasets(cfg: Any, *loops: str, of_type: tuple[str, ...] = ()) -> list[dict]:
    """Return the datasets of `loops` (default: all) in `cfg` whose type is in `of_type`, wrappers first."""
    loaders = [cfg.get(f'{loop}_dataloader') or {} for loop in loops or LOOPS]
    children = _flatten([loader.get('dataset') for loader in loaders], 'dataset', 'datasets')
    return [dataset for dataset in children if not of_type or get_type_name(dataset) in of_type]


def find_steps(cfg: Any, *loops: str) -> list[dict]:
    """Return the pipeline steps of `loops` (default: all) in `cfg`, including nested ones."""
    return _flatten([dataset.get('pipeline') for dataset in find_datasets(cfg, *loops)], 'transforms')


def packs_original_boxes(cfg: Any, loop: str) -> bool:
    """Return whether the samples of `loop` in `cfg` hold their boxes in original image pixels."""
    endings = [dataset['pipeline'][-2:] for dataset in find_datasets(cfg, loop) if dataset.get('pipeline')]
    return bool(endings) and all(
        list(map(get_type_name, last)) == ['LoadAnnotations', 'PackDetInputs']
        and all(last[0].get(name, True) for name in ('with_bbox', 'with_label'))
        for last in endings
    )


def find_metrics(cfg: Any, *loops: str) -> list[dict]:
    """Return the metrics of `loops` (default: all) in `cfg`."""
    return _flatten([cfg.get(f'{loop}_evaluator') for loop in loops or LOOPS], 'metrics')


def _flatten(value: Any, *inner_keys: str) -> list[dict]:
    if isinstance(value, dict):
        return [value, *_flatten([value.get(key) for key in inner_keys], *inner_keys)]
    return [part for item in value for part in _flatten(item, *inner_keys)] if isinstance(value, list | tuple) else []
