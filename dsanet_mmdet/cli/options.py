"""The flags that several commands share."""

import argparse
import os
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

from dsanet_mmdet.config.flags import Flags
from dsanet_mmdet.data.splits import FORMAT_NAMES, NamedData
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.runs.config_files import apply_overrides, load_config
from dsanet_mmdet.runs.run_directory import RunDirectory
from dsanet_mmdet.runtime.process import WORLD_SIZE_VARIABLES, get_process_count

MODEL_HELP = "a checkpoint, a run or shared directory, hf://OWNER/REPO, a name from mmdet's zoo, or an ONNX file"


def parse_positive_int(text: str) -> int:
    """Return `text` as an integer of at least 1."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f'needs a whole number of 1 or more, got {text!r}')
    return int(text)


def parse_duration(text: str) -> float:
    """Return `text` as a positive number of minutes."""
    if not re.fullmatch(r'\d*\.?\d+', text) or not float(text):
        raise argparse.ArgumentTypeError(f'needs a number of minutes above 0, got {text!r}')
    return float(text)


def parse_image_size(text: str) -> tuple[int, int]:
    """Return the longer and the shorter side of `text`, such as '640x480', or '640' for a square."""
    if not re.fullmatch(r'\d+(x\d+)?', text) or min(sides := [int(side) for side in text.split('x')]) < 64:
        raise argparse.ArgumentTypeError(f'needs a size such as 640x480, with sides of 64 or more, got {text!r}')
    return max(sides), min(sides)


def parse_tile_size(text: str) -> tuple[int, int] | str:
    """Return the width and height in `text`, or 'off'."""
    if text == 'off':
        return text
    longest, shortest = parse_image_size(text)
    return (longest, shortest) if int(text.split('x')[0]) == longest else (shortest, longest)


def add_data_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group('data', 'With these, the classes come from the files.').add_argument
    add(
        '--data',
        action='append',
        default=[],
        type=Path,
        metavar='PATH',
        help='a directory, a data.yaml or an annotation file; repeat it for several',
    )
    add('--data-format', choices=FORMAT_NAMES, help='for a directory that has several')
    for split, name in (('train', 'training'), ('val', 'validation')):
        add(f'--{split}-ann', type=Path, metavar='FILE', help=f'the {name} labels: a file, or a directory of them')
        add(f'--{split}-images', type=Path, metavar='DIR', help=f'the {name} images')


def parse_data_arguments(args: argparse.Namespace) -> NamedData:
    """Return the data flags of `args`, with make_absolute paths."""

    def make_absolute(path: Path) -> Path:
        return Path(os.path.abspath(path))

    pairs = (args.train_ann, args.train_images, args.val_ann, args.val_images)
    return NamedData(
        tuple(map(make_absolute, args.data)), args.data_format, *(path and make_absolute(path) for path in pairs)
    )


def add_size_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group('sizes', 'By default, as the model was trained.').add_argument
    add('--image-size', type=parse_image_size, metavar='WxH', help='resize each image or tile to fit within this')
    add(
        '--tile',
        type=parse_tile_size,
        metavar='WxH|off',
        help="cut images into tiles of this size, in the image's own pixels",
    )
    add('--max-detections', type=parse_positive_int, metavar='N', help='for each image')


def add_precision_flag(parser: argparse.ArgumentParser) -> None:
    choices = ('auto', 'bf16', 'fp16', 'fp32')
    parser.add_argument('--precision', choices=choices, help='auto, the default, is the fastest that the hardware has')
    parser.add_argument('--amp', dest='precision', action='store_const', const='auto', help='means --precision auto')


def add_override_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--cfg-options', nargs='+', action='extend', default=[], metavar='K=V', help='config overrides')


def add_recipe_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    length = parser.add_mutually_exclusive_group().add_argument
    length('--epochs', type=parse_positive_int, metavar='N', help='stretch the whole schedule to N epochs')
    length('--minutes', type=parse_duration, metavar='N', help='stretch it to N minutes of training')
    add(
        '--patience',
        type=parse_positive_int,
        metavar='N',
        help='stop once N epochs have not raised the validated score',
    )
    add('--batch-size', type=parse_positive_int, metavar='N', help='the global batch; the learning rate follows it')
    add('--image-size', type=parse_image_size, metavar='WxH', help='resize images to fit within this, either way up')
    add('--accumulate', type=parse_positive_int, metavar='N', help='take each batch in N parts, to save memory')


def add_backbone_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add('--backbone', metavar='timm/NAME', help='a pretrained timm model, to which the neck is fitted')
    add('--pretrained', metavar='FILE', help="the backbone's weights: a file, hf://OWNER/REPO, or none")


def add_training_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add('--overwrite', action='store_true', help="delete another run's checkpoints from the run directory")
    add('--compile', action='store_true', help='torch.compile the network; it takes minutes to start')
    add('--seed', type=int, metavar='N', help='make the run repeatable')


def add_config_flag(parser: argparse.ArgumentParser) -> None:
    help_text = 'the config of a stock checkpoint that does not hold it as plain data'
    parser.add_argument('--config', dest='model_config', metavar='FILE', help=help_text)


def add_job_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--work-dir', metavar='DIR', help='the run directory (default: work_dirs/CONFIG)')
    add_override_flag(parser)
    parser.add_argument('--launcher', choices=('none', *WORLD_SIZE_VARIABLES), default='none')
    parser.add_argument('--local_rank', '--local-rank', type=int, default=0, help=argparse.SUPPRESS)
    add_precision_flag(parser)
    add_data_flags(parser)


def build_flags(args: argparse.Namespace) -> Flags:
    """Return the `Flags` in `args`, and export the variables that their launcher implies."""
    given = {field.name: getattr(args, field.name) for field in fields(Flags) if hasattr(args, field.name)}
    if 'launcher' in given:
        under_torchrun = args.launcher == 'none' and 'TORCHELASTIC_RUN_ID' in os.environ
        given['launcher'] = 'pytorch' if under_torchrun else args.launcher
        # For mmengine, and for configs that ask for it
        os.environ['WORLD_SIZE'] = str(get_process_count(given['launcher']))
        os.environ.setdefault('LOCAL_RANK', str(args.local_rank))
    return Flags(**{**given, 'data': parse_data_arguments(args)})


def load_run_config(directory: RunDirectory, args: argparse.Namespace) -> Any:
    """Return the config of the run in `directory`, with the --cfg-options of `args`."""
    from dsanet_mmdet.training.plan import load_stored_config

    return apply_overrides(load_stored_config(directory), parse_overrides(args.cfg_options))


def load_named_config(name: str | Path, args: argparse.Namespace) -> Any:
    """Return the config file or shipped config `name`, with the --cfg-options of `args`."""
    return load_config(name, parse_overrides(args.cfg_options))


def parse_overrides(pairs: list[str]) -> dict[str, Any]:
    """Return the KEY=VALUE `pairs` as a dict. Unlike mmengine, keep the spaces inside paths and class names."""
    from mmengine.config import DictAction
    from mmengine.utils import apply_to

    overrides = {}
    for pair in pairs:
        key, equals, text = pair.partition('=')
        if not equals or text.count('(') != text.count(')') or text.count('[') != text.count(']'):
            raise UserError(f'--cfg-options takes KEY=VALUE, with balanced brackets. Got {pair!r}.')
        shielded = re.sub(r'(?<=[^\s,(\[]) +(?=[^\s,)\]])', lambda spaces: '\0' * len(spaces[0]), text)
        value = DictAction._parse_iterable(shielded)
        overrides[key] = apply_to(value, lambda item: isinstance(item, str), lambda item: item.replace('\0', ' '))
    return overrides
