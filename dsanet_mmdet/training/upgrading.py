"""`dsanet upgrade`: adds our parts to a trained detector, and trains it briefly."""

import copy
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mmengine.config import Config
from mmengine.dist import is_main_process

from dsanet_mmdet.config import resolve, upgrade
from dsanet_mmdet.config.datasets import get_configured_classes
from dsanet_mmdet.config.flags import Flags
from dsanet_mmdet.data.reader import read_classes
from dsanet_mmdet.data.sets import Data, open_data
from dsanet_mmdet.errors import UserError, format_enumeration
from dsanet_mmdet.nested import get_type_name
from dsanet_mmdet.runs.checkpoint import Checkpoint, read_checkpoint
from dsanet_mmdet.runs.config_files import apply_overrides, load_config
from dsanet_mmdet.runs.predictors import match_classes
from dsanet_mmdet.runs.run_directory import RunDirectory, resolve_checkpoint
from dsanet_mmdet.runs.stock import open_model
from dsanet_mmdet.training import jobs
from dsanet_mmdet.training.plan import plan_training

RECIPE = 'dsanet-conf_spa-r50_fpn_upgrade_coco'
AP, AP50 = 'coco/bbox_mAP', 'coco/bbox_mAP_50'
AP_TOLERANCE = 0.002  # Of AP
NEW_CLASS_LR_FACTOR = 5  # The recipe's rate only refines what has been learnt.


def build_stock_config(source: str, config: str | None = None) -> tuple[Config, Checkpoint]:
    """Return a config that runs the model `source` unchanged, and its checkpoint.

    A stored config is sanitized, unless the file `config` replaces it.
    """
    checkpoint, record = open_model(source, config)
    if not config:
        record = record.validate_settings(checkpoint.source)
    cfg = upgrade.build_upgrade_config(load_config(RECIPE), record)
    cfg.load_from_classes = record.classes
    cfg.update(load_from=checkpoint.source, work_dir=str(Path('work_dirs', Path(source).absolute().stem)))
    if config:
        cfg.custom_imports = load_config(config).get('custom_imports') or cfg.custom_imports
    return cfg, checkpoint


def upgrade_model(source: str, config: str | None, flags: Flags, overrides: dict[str, Any]) -> None:
    """Add our parts to the model `source`, check that its AP is unchanged, and train it with `flags`.

    `config` describes a stock checkpoint, and `overrides` are the --cfg-options.
    """
    stock = build_stock_config(source, config)[0]
    data = open_data(flags.data)
    data_classes = read_classes(data.splits['train']) if 'train' in data.splits else ()
    if len(match_classes(get_configured_classes(stock, 'train') or (), data_classes)) < len(data_classes):
        stock.optim_wrapper.optimizer.lr *= NEW_CLASS_LR_FACTOR
    stock.work_dir += '_upgraded'
    if config and not any(flags.data):
        user_config = load_config(config)
        stock.update({key: user_config[key] for key in user_config if key.endswith(('_dataloader', '_evaluator'))})
    ours, added = upgrade.add_parts(stock, load_config(RECIPE).model.neck.attention)
    ours = apply_overrides(ours, overrides)
    if not flags.overwrite:
        RunDirectory(resolve.get_work_dir(ours, flags)).refuse_if_taken()
    _print_on_main_process(
        f'Adding {format_enumeration(added)} to the {get_type_name(stock.model)} in {stock.load_from}.'
    )

    # The overrides may change the data or the sizes, which both must share.
    stock = apply_overrides(stock, {key: value for key, value in overrides.items() if not key.startswith('model.')})
    rows = {
        'Stock': _evaluate_initial_model(stock, flags, data),
        'Upgraded, before training': _evaluate_initial_model(ours, flags, data),
    }
    before, start = (row[AP] for row in rows.values())
    _print_on_main_process(
        f'The stock model has AP {100 * before:.2f}, and the upgraded one starts at {100 * start:.2f}.'
    )
    if abs(before - start) > AP_TOLERANCE and not any(key.startswith('model.') for key in overrides):
        raise UserError('The parts should not change this model before they are trained. Please report its config.')

    is_main, directory = is_main_process(), jobs.train(ours, flags, data)
    if is_main:
        rows['Upgraded, after training'] = read_checkpoint(resolve_checkpoint(directory)).content['meta']['figures']
        print(_format_summary(rows, directory))


def _evaluate_initial_model(cfg: Config, flags: Flags, data: Data) -> dict:
    """Return the validation metrics of `cfg` before training, in fp32 so that rounding adds no difference."""
    with TemporaryDirectory() as scratch:
        # mmengine keeps one logger and one visualizer of each name, and the run itself must get new ones.
        cfg = copy.deepcopy(cfg)
        cfg.update(experiment_name=(name := Path(scratch).name), visualizer=dict(name=name, vis_backends=None))
        runner: Any = jobs.build_runner(plan_training(cfg, replace(flags, work_dir=scratch, precision='fp32'), data))
        figures = runner.validate_start() if runner.cfg.get('val_dataloader') else {}
    if figures.get(AP, -1) < 0:
        raise UserError("An upgrade is judged by COCO's AP, on labelled validation images. Pass --data DIR.")
    return figures


def _format_summary(rows: dict[str, dict], directory: Path) -> str:
    lines = ['', '| Model | AP | AP50 |', '| --- | --- | --- |']
    lines += [f'| {name} | {100 * row[AP]:.1f} | {100 * row[AP50]:.1f} |' for name, row in rows.items()]
    before, _, after = (row[AP] for row in rows.values())
    if after <= before:
        return '\n'.join(
            [*lines, '', f'Training did not raise AP, so keep the stock model. The run is in {directory}.']
        )
    caveat = 'Some of the gain may come from the extra training, and not from the parts.'
    return '\n'.join([*lines, '', f'The upgraded model is in {directory}. {caveat}'])


def _print_on_main_process(text: str) -> None:
    if is_main_process():
        print(text, flush=True)
