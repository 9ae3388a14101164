"""The `dsanet` command. Each subcommand's module imports torch only once it runs, so that --help is instant."""

import argparse
import sys
from collections.abc import Sequence

from dsanet_mmdet import __version__
from dsanet_mmdet.cli import (
    check_data,
    compare,
    config,
    demo,
    doctor,
    export,
    flops,
    mmdet,
    predict,
    test,
    train,
    upgrade,
)
from dsanet_mmdet.cli.failures import run_guarded
from dsanet_mmdet.runtime.process import select_fork_start_method

COMMANDS = {
    'train': train,
    'upgrade': upgrade,
    'test': test,
    'compare': compare,
    'predict': predict,
    'export': export,
    'check-data': check_data,
    'config': config,
    'flops': flops,
    'mmdet': mmdet,
    'demo': demo,
    'doctor': doctor,
}


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of all subcommands."""
    parser = argparse.ArgumentParser(prog='dsanet', description='DSANet and SPANet for MMDetection.')
    parser.add_argument('--version', action='version', version=f'dsanet-mmdet {__version__}')
    subparsers = parser.add_subparsers(dest='command', metavar='COMMAND', required=True)
    for name, command in COMMANDS.items():
        command.add_arguments(subparsers.add_parser(name, help=command.__doc__, description=command.__doc__))
    return parser


def parse(argv: list[str]) -> argparse.Namespace:
    """Return the parsed arguments of `argv`."""
    parser = build_parser()
    args, rest = parser.parse_known_args(argv)
    if args.command == 'test' and args.config is None and len(rest) == 1 and not rest[0].startswith('-'):
        # With a flag between CONFIG and MODEL, argparse takes the first for MODEL.
        args.config, args.checkpoint = args.checkpoint, rest.pop()
    return parser.parse_args(argv) if rest else args


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default that of this process, and return its exit status."""
    argv = sys.argv[1:] if argv is None else list(argv)
    args = parse(argv)
    select_fork_start_method()
    return run_guarded(lambda: COMMANDS[args.command].run(args), argv)
