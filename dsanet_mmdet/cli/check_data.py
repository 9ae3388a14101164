"""Check labelled data, and say what is in it."""

import argparse
from pathlib import Path
from typing import Any

from dsanet_mmdet.cli import options
from dsanet_mmdet.errors import UserError, format_enumeration
from dsanet_mmdet.files import refuse_unless_ours
from dsanet_mmdet.runs.config_files import load_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add('path', nargs='?', type=Path, metavar='PATH', help='the same as --data PATH')
    add('--config', default='dsanet-conf_r18_fpn_finetune', help='whose size and anchors to use (%(default)s)')
    add('--deep', action='store_true', help='decode every image in full, whatever the cache says')
    add('--sheet', type=Path, metavar='FILE.jpg', help='save a contact sheet of labelled samples')
    options.add_data_flags(parser)


def run(args: argparse.Namespace) -> None:
    args.data += [args.path] if args.path else []
    if not any(named := options.parse_data_arguments(args)):
        raise UserError('Name the data: dsanet check-data --data DIR, or --train-ann FILE --train-images DIR.')
    if args.sheet:
        if args.sheet.suffix.lower() not in ('.jpg', '.jpeg', '.png'):
            raise UserError(f'--sheet takes a .jpg or .png file, got {args.sheet}.')
        refuse_unless_ours(args.sheet, '--sheet')

    from rich.console import Console

    from dsanet_mmdet.data import drawing, report, survey
    from dsanet_mmdet.data.sets import open_data

    opened = open_data(named, needs_training=False)
    if any(paths.is_class_directories for paths in opened.splits.values()):
        raise UserError('check-data reads labelled boxes. Class directories are checked when training starts.')
    print(*opened.notes, sep='\n', end='\n' if opened.notes else '')
    cfg = load_config(args.config)
    splits = _describe_splits(opened.splits, cfg, args.deep)
    if len(splits) == 2:
        print(*report.describe_overlap(*splits.values()) or ['No image is in both splits.'])
    tables = (
        survey.build_class_table(splits),
        survey.build_size_table(splits, _report_fitted_config(cfg, splits, args.config)),
    )
    Console(highlight=False).print('', tables[0], '', tables[1])
    if args.sheet:
        drawing.save_signed(drawing.draw_contact_sheet(list(splits.values())), args.sheet)
        print(f'\nSaved {args.sheet}')


def _describe_splits(paths: dict, cfg: Any, is_deep: bool) -> dict:
    from dsanet_mmdet.config import parts
    from dsanet_mmdet.data import report, survey
    from dsanet_mmdet.data.dataset import CheckedCocoDataset
    from dsanet_mmdet.data.reader import read_classes

    filters = next((part['filter_cfg'] for part in parts.find_datasets(cfg, 'train') if 'filter_cfg' in part), None)
    classes, splits = read_classes(paths.get('train') or paths['val']), {}
    for name, (annotations, images) in paths.items():
        files: dict = dict(ann_file=str(annotations), data_prefix=dict(img=str(images)))
        dataset = CheckedCocoDataset(
            **files, metainfo=dict(classes=classes), filter_cfg=filters, test_mode=name != 'train'
        )
        splits[name] = dataset.split
        if is_deep:
            survey.decode_every_image(dataset.split)
        print('\n'.join(report.describe(dataset.split, classes, dataset.filtered)))
    return splits


def _report_fitted_config(config: Any, splits: dict, name: str) -> Any:
    """Print how `config` would be fitted to `splits`, and return the box sizes that its anchors then match."""
    from dsanet_mmdet.config import limits, parts, resolve
    from dsanet_mmdet.config.facts import DataFacts
    from dsanet_mmdet.config.flags import Flags
    from dsanet_mmdet.data.preprocessing import find_resize_step
    from dsanet_mmdet.data.survey import AnchorCoverage
    from dsanet_mmdet.runtime.devices import Devices

    train, val = ([splits[split_name]] if split_name in splits else [] for split_name in ('train', 'val'))
    config = resolve.resolve_paths(config, Flags())
    cfg, fitted, warnings = resolve.resolve_training_config(config, Flags(), DataFacts((), train, val), Devices())
    for line in [f'{name} would train with {format_enumeration(fitted)}.'] * bool(fitted) + warnings:
        print(line)
    anchor_limits, step = limits.compute_anchor_coverage(cfg), find_resize_step(parts.find_steps(cfg, 'test'))
    return (
        AnchorCoverage(step['scale'], anchor_limits.min_area, anchor_limits.heading, step.get('zoom_range'))
        if anchor_limits and step
        else None
    )
