"""Add attention, gates and confidence to a trained MMDetection model, and train it briefly."""

import argparse

from dsanet_mmdet.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('checkpoint', metavar='MODEL', help="a stock checkpoint, or a name from mmdet's model zoo")
    options.add_config_flag(parser)
    options.add_job_flags(parser)
    options.add_recipe_flags(parser)
    options.add_training_flags(parser)


def run(args: argparse.Namespace) -> None:
    flags = options.build_flags(args)

    from dsanet_mmdet.training.upgrading import upgrade_model

    upgrade_model(args.checkpoint, args.model_config, flags, options.parse_overrides(args.cfg_options))
