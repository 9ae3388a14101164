"""List the shipped configs, or write one out to edit."""

import argparse
import os
from pathlib import Path

from dsanet_mmdet.errors import UserError
from dsanet_mmdet.files import write_text
from dsanet_mmdet.runs.config_files import format_config, list_shipped_configs, load_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('name', nargs='?', help='the config to write out; without it, all are listed')
    parser.add_argument('--out', type=Path, metavar='FILE', help='where to write it (default: the terminal)')


def run(args: argparse.Namespace) -> None:
    if args.out and (args.name is None or args.out.suffix != '.py'):
        raise UserError("--out takes a .py file, and needs a config's name: dsanet config NAME --out FILE.py")
    if args.out and os.path.lexists(args.out):
        raise UserError(f'{args.out} exists already. Delete it, or choose another --out.')
    if args.name is None:
        print('\n'.join(list_shipped_configs()))
    elif args.out is None:
        print(format_config(load_config(args.name)))
    else:
        write_text(args.out, format_config(load_config(args.name)))
        print(f'Wrote {args.out}. Train it with: dsanet train {args.out}')
