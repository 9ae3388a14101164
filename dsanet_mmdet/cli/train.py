"""Train a model."""

import argparse
from dataclasses import replace
from pathlib import Path

from dsanet_mmdet.cli import options
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.runs.run_directory import RunDirectory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'config', nargs='?', help="a file or a shipped name (default: the run's own, or the best for the data)"
    )
    options.add_job_flags(parser)
    options.add_recipe_flags(parser)
    options.add_backbone_flags(parser)
    options.add_training_flags(parser)
    add = parser.add_argument
    add(
        '--resume',
        nargs='?',
        const='auto',
        metavar='RUN',
        help='continue this run directory or checkpoint, or the latest',
    )
    add('--auto-scale-lr', action='store_true', help="adapt the learning rate to the config's batch size")


def run(args: argparse.Namespace) -> None:
    flags, data, notes = options.build_flags(args), None, []
    resumed = None if args.resume == 'auto' else args.resume
    if not flags.work_dir and resumed and Path(resumed).is_dir():
        flags = replace(flags, work_dir=resumed)
    training_data = next(filter(None, (*flags.data.sets, flags.data.train_ann)), None)
    if not flags.work_dir and not args.config and not resumed and training_data:
        directory = training_data.parent if training_data.is_file() else training_data
        flags = replace(flags, work_dir=str(Path('work_dirs', directory.name)))
    if not args.config and not training_data and not (resumed or (args.resume and flags.work_dir)):
        raise UserError(
            'Name the data (dsanet train --data DIR), a config that `dsanet config` lists, or a run to continue '
            '(dsanet train --resume RUN).'
        )

    if args.config:
        cfg = options.load_named_config(args.config, args)
    elif (run_directory := RunDirectory.from_source(resumed or flags.work_dir or '')) and (
        resumed or not training_data or (args.resume and run_directory.find_latest_checkpoint())
    ):
        cfg = options.load_run_config(run_directory, args)
    else:
        if not flags.overwrite:
            run_directory.refuse_if_taken()
        from dsanet_mmdet.data.sets import open_data
        from dsanet_mmdet.training.config_selection import choose_config

        name, reason = choose_config(flags, data := open_data(flags.data))
        cfg, notes = options.load_named_config(name, args), [f'Chose {name}. {reason}']

    from dsanet_mmdet.training import jobs

    jobs.train(cfg, flags, data, notes)
