"""Train several configs over several seeds, and print their scores as a Markdown table."""

import argparse
import hashlib
import signal
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from dsanet_mmdet.cli import options
from dsanet_mmdet.data.splits import NamedData, SplitPaths
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.files import hash_file
from dsanet_mmdet.output_directory import OutputDirectory
from dsanet_mmdet.runs.config_files import find_config, load_config

TABLE = 'table.md'
FORWARDED_FLAGS = ('epochs', 'minutes', 'patience', 'backbone', 'batch_size', 'accumulate', 'pretrained', 'precision')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add('configs', nargs='+', metavar='CONFIG', help='config files or shipped names; the first is the baseline')
    add('--seeds', type=options.parse_positive_int, default=3, metavar='N', help='runs of each config (%(default)s)')
    add('--work-dir', type=Path, default='work_dirs/compare', metavar='DIR', help='for all runs (%(default)s)')
    add('--jobs', type=options.parse_positive_int, default=1, metavar='N', help='runs at a time, which share the cores')
    add('--devices', type=options.parse_positive_int, default=1, metavar='N', help='devices for each run')
    options.add_recipe_flags(parser)
    options.add_backbone_flags(parser)
    options.add_override_flag(parser)
    options.add_precision_flag(parser)
    options.add_data_flags(parser)


def run(args: argparse.Namespace) -> int:
    named, paths = options.parse_data_arguments(args), [find_config(name) for name in args.configs]
    if len({path.stem for path in paths}) < len(paths):
        raise UserError(
            'Two of the configs have the same file name, and so would share a directory. Rename or drop one.'
        )

    from dsanet_mmdet.data.sets import open_data
    from dsanet_mmdet.training.published import get_published_ap
    from dsanet_mmdet.training.trials import Trial

    trials, published, splits = {}, {}, open_data(named).splits
    for path in paths:
        cfg = load_config(path, options.parse_overrides(args.cfg_options))
        settings = repr([cfg.to_dict(), _format_recipe_flags(args), args.devices])
        files = _list_annotation_files(cfg, splits)
        digest = hashlib.sha256(repr([settings, *map(hash_file, files)]).encode()).hexdigest()
        directories = [args.work_dir / path.stem / f'seed_{seed}' for seed in range(args.seeds)]
        trials[path.stem] = [
            Trial(_build_train_command(args, path, named, directory, seed), directory, digest, seed)
            for seed, directory in enumerate(directories)
        ]
        if (figure := get_published_ap(path, files)) is not None:
            published[path.stem] = figure
    with OutputDirectory(args.work_dir).lock_directory():
        return _train_and_report(trials, published, args)


def _train_and_report(trials: dict[str, list], published: dict[str, float], args: argparse.Namespace) -> int:
    from dsanet_mmdet.evaluation.comparison import format_comparison_table
    from dsanet_mmdet.training.trials import partition_gpus, run_trials

    def save_table() -> str:
        results = {name: [trial.result for trial in runs if trial.result] for name, runs in trials.items()}
        OutputDirectory(args.work_dir).write_text(TABLE, table := format_comparison_table(results, published))
        return table

    by_seed = [trial for runs in zip(*trials.values(), strict=True) for trial in runs]  # Every row fills early.
    left = sum(trial.result is None for trial in by_seed)
    print(f'{left} of {len(by_seed)} runs are left. {args.work_dir / TABLE} grows as they end.', file=sys.stderr)
    for number in (signal.SIGINT, signal.SIGTERM):  # The usual handler exits at once, and would orphan the runs.
        signal.signal(number, signal.default_int_handler)
    try:
        with closing(run_trials(by_seed, args.jobs, partition_gpus(args.devices))) as ended:
            for trial in ended:
                outcome = 'finished' if trial.result else f'failed. From {trial.log.name}:\n{trial.read_last_error()}'
                print(f'{trial.directory} {outcome}', file=sys.stderr)
                save_table()
    except KeyboardInterrupt:
        print('\nStopped. Repeat the command to continue.', file=sys.stderr)
        return 128 + signal.SIGINT
    print(save_table(), end='')
    if failed := sum(trial.result is None for trial in by_seed):
        raise UserError(f'{failed} of {len(by_seed)} runs failed, and are not in the table. Their logs say why.')
    return 0


def _list_annotation_files(cfg: Any, splits: dict[str, SplitPaths]) -> list[Path]:
    """Return the training and validation files of `cfg`. Parsing them now reports an error once, not in each run."""
    from dsanet_mmdet.config.datasets import list_coco_files, use_data
    from dsanet_mmdet.data.reader import read_annotations

    if not cfg.get('val_dataloader') or ('train' in splits and 'val' not in splits):
        raise UserError('A comparison needs validation data. Pass --data DIR, or --val-ann and --val-images.')
    use_data(cfg, splits)
    files = [paths.annotations for loop in ('train', 'val') for paths in list_coco_files(cfg, loop)]
    for file in files:
        read_annotations(file)
    return files


def _format_recipe_flags(args: argparse.Namespace) -> list[str]:
    flags = [f'--{name.replace("_", "-")}={value}' for name in FORWARDED_FLAGS if (value := getattr(args, name))]
    flags += ['--image-size={}x{}'.format(*args.image_size)] if args.image_size else []
    return flags + [f'--cfg-options={pair}' for pair in args.cfg_options]


def _build_train_command(args: argparse.Namespace, config: Path, named: NamedData, directory: Path, seed: int) -> list:
    launcher = ['-m', 'torch.distributed.run', '--standalone', f'--nproc-per-node={args.devices}']
    flags = zip(('data-format', 'train-ann', 'train-images', 'val-ann', 'val-images'), named[1:], strict=True)
    data = [f'--{flag}={value}' for flag, value in (*(('data', path) for path in named.sets), *flags) if value]
    command = [sys.executable, *(launcher if args.devices > 1 else ()), '-m', 'dsanet_mmdet', 'train']
    return [
        *command,
        config.absolute(),
        f'--work-dir={directory}',
        f'--seed={seed}',
        *data,
        *_format_recipe_flags(args),
        '--resume',
    ]
