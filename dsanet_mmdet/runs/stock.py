"""Identifies the model of a checkpoint, including a stock one, without running code from it."""

import ast
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmdet.datasets import CocoDataset
from mmdet.registry import DATASETS

from dsanet_mmdet.errors import UserError
from dsanet_mmdet.nested import get_type_name, iter_sections
from dsanet_mmdet.runs.checkpoint import Checkpoint, convert_to_primitives, read_checkpoint
from dsanet_mmdet.runs.config_files import load_config
from dsanet_mmdet.runs.record import ModelRecord
from dsanet_mmdet.runs.run_directory import resolve_checkpoint
from dsanet_mmdet.runs.zoo import find_zoo_model

UNUSED_COCO_IDS = (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)


def open_model(source: str | Path, config: str | Path | None = None) -> tuple[Checkpoint, ModelRecord]:
    """Return the checkpoint and record of `source`, which is any MODEL. `config` overrides its stored config."""
    checkpoint = read_checkpoint(resolve_checkpoint(source))
    if checkpoint.record and not config:
        return checkpoint, checkpoint.record
    config = config or ((listed := find_zoo_model(source)) and listed.config)
    settings = convert_to_primitives(load_config(config).to_dict()) if config else _parse_stored_config(checkpoint)
    record = _build_record(settings, checkpoint)
    if checkpoint.record:
        record = replace(checkpoint.record, model=record.model, test_pipeline=record.test_pipeline)
    elif not checkpoint.classes:  # Some of the zoo's files do not name them.
        checkpoint.content['meta']['CLASSES'] = record.classes
    return checkpoint, record


def _parse_stored_config(checkpoint: Checkpoint) -> dict:
    """Return the settings in the Python source that mmengine stores in `checkpoint`, without executing it."""
    try:
        statements: list[Any] = ast.parse(checkpoint.content['meta']['cfg']).body
        settings = {statement.targets[0].id: _evaluate_literal(statement.value) for statement in statements}
    except (AttributeError, KeyError, MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        settings = {}
    if not isinstance(settings.get('model'), dict):
        raise UserError(
            f'{checkpoint.source} does not describe its model as plain data, and no code in a checkpoint is run. '
            'Name its config with --config FILE (in Python, config=FILE).'
        )
    return settings


def _evaluate_literal(node: ast.expr) -> Any:
    if isinstance(node, ast.Call) and getattr(node.func, 'id', None) == 'dict' and len(node.args) < 2:
        return dict(
            *map(_evaluate_literal, node.args),
            **{str(pair.arg): _evaluate_literal(pair.value) for pair in node.keywords},
        )
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return {_evaluate_literal(key): _evaluate_literal(value) for key, value in pairs}  # type: ignore[arg-type]
    if isinstance(node, ast.List | ast.Tuple):
        return (list if isinstance(node, ast.List) else tuple)(map(_evaluate_literal, node.elts))
    return ast.literal_eval(node)


def _build_record(settings: dict, checkpoint: Checkpoint) -> ModelRecord:
    datasets = list(iter_sections([settings.get('test_dataloader'), settings.get('val_dataloader')]))
    dataset = next((candidate for candidate in datasets if 'pipeline' in candidate), {})
    classes = tuple(
        checkpoint.classes or (dataset.get('metainfo') or {}).get('classes') or _get_default_classes(dataset)
    )
    counts = {head['num_classes'] for head in iter_sections(settings['model']) if 'num_classes' in head}
    if counts and len(classes) not in counts:
        raise UserError(
            f'{checkpoint.source} has {max(counts)} classes, and {len(classes)} names are known for them. Pass '
            '--config FILE, with metainfo=dict(classes=...) in its test dataset.'
        )
    is_coco = classes == CocoDataset.METAINFO['classes']
    ids = (
        [candidate for candidate in range(1, 91) if candidate not in UNUSED_COCO_IDS]
        if is_coco
        else range(len(classes))
    )
    model = {'data_preprocessor': settings.get('data_preprocessor'), **settings['model']}
    return ModelRecord(classes, tuple(ids), settings.get('default_scope', 'mmdet'), model, dataset.get('pipeline'))


def _get_default_classes(dataset: dict) -> tuple[str, ...]:
    name = get_type_name(dataset).removeprefix('Checked')
    return getattr(DATASETS.module_dict.get(name), 'METAINFO', {}).get('classes', ())
