"""Draw scenes, train a small detector on them, and save pictures of what it finds."""

import argparse
from pathlib import Path

from dsanet_mmdet.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--work-dir', type=Path, default=Path('work_dirs/demo'), metavar='DIR', help='(%(default)s)')
    parser.add_argument('--epochs', type=options.parse_positive_int, metavar='N')
    options.add_precision_flag(parser)


def run(args: argparse.Namespace) -> None:
    from dsanet_mmdet.inference.demo import run_demo

    run_demo(args.work_dir, args.epochs, args.precision or 'auto')
