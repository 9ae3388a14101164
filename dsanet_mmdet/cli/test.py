"""Evaluate a checkpoint."""

import argparse
from pathlib import Path

from dsanet_mmdet.cli import options
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.files import refuse_unless_ours
from dsanet_mmdet.runs.config_files import apply_overrides
from dsanet_mmdet.runs.run_directory import CONFIG, RunDirectory
from dsanet_mmdet.runs.zoo import find_zoo_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('config', nargs='?', help="a file or a shipped name (default: the model's own)")
    options.add_config_flag(parser)
    options.add_job_flags(parser)
    options.add_size_flags(parser)
    add = parser.add_argument
    add('checkpoint', metavar='MODEL', help=options.MODEL_HELP)
    add('--batch-size', type=options.parse_positive_int, metavar='N', help='images at a time on each device')
    add('--out', type=Path, metavar='FILE.pkl', help='also pickle the predictions, as mmdet does')
    add('--show', action='store_true', help='show the detections in a window')
    add('--show-dir', metavar='DIR', help='save pictures of the detections in this directory of the run')
    add('--wait-time', type=float, default=2, metavar='SECONDS', help='how long to show each picture')
    add('--tta', action='store_true', help='test-time augmentation')


def run(args: argparse.Namespace) -> None:
    if args.out:
        if args.out.suffix not in ('.pkl', '.pickle'):
            raise UserError(f'--out must end in .pkl, got {args.out}.')
        refuse_unless_ours(args.out, '--out')
    flags, config = options.build_flags(args), args.config or args.model_config
    if args.checkpoint.lower().endswith('.onnx'):
        if config or args.cfg_options or args.out or args.tta or args.show or args.show_dir:
            raise UserError('An ONNX file is tested with just the data flags, the size flags and --work-dir.')
        from dsanet_mmdet.inference.scoring import test_onnx

        return test_onnx(args.checkpoint, flags)
    tested = args.checkpoint
    if not config and (listed := find_zoo_model(tested)):
        from dsanet_mmdet.runs.stock import open_model

        config, tested = listed.config, open_model(tested)[0]
    if config:
        cfg = options.load_named_config(config, args)
    elif (directory := RunDirectory.from_source(tested)).find(CONFIG):
        cfg = options.load_run_config(directory, args)
    else:
        from dsanet_mmdet.training.upgrading import build_stock_config

        cfg, tested = build_stock_config(tested)
        cfg = apply_overrides(cfg, options.parse_overrides(args.cfg_options))

    from dsanet_mmdet.training import jobs

    return jobs.test(cfg, flags, tested, args.out)
