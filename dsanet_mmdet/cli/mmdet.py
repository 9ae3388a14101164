"""Run one of MMDetection's own scripts, or any other that imports it, with this plugin loaded."""

import argparse
import runpy
import sys
from pathlib import Path

from dsanet_mmdet.errors import UserError, suggest_nearest
from dsanet_mmdet.runs.zoo import find_mmdet_directory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'script', nargs='?', help='a file, or a name such as confusion_matrix; without it, all are listed'
    )
    parser.add_argument('arguments', nargs=argparse.REMAINDER, metavar='...', help="the script's own")


def run(args: argparse.Namespace) -> None:
    tools = find_mmdet_directory() / 'tools'
    scripts = {path.relative_to(tools).with_suffix('').as_posix(): path for path in sorted(tools.rglob('*.py'))}
    if not args.script:
        return print('\n'.join(scripts))
    script_name = Path(args.script).as_posix().removeprefix('tools/').removesuffix('.py')
    shipped = (path for name, path in scripts.items() if script_name in (name, path.stem))
    if not (script := Path(args.script) if Path(args.script).is_file() else next(shipped, None)):
        raise UserError(
            f'{args.script} is neither a file nor a script of mmdet. '
            f'The nearest is {suggest_nearest(script_name, scripts)}.'
        )
    sys.argv = [str(script), *args.arguments]
    sys.path.insert(0, str(script.absolute().parent))  # As `python SCRIPT` would
    runpy.run_path(str(script), run_name='__main__')
    return None
