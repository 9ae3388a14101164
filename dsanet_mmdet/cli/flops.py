"""Count the parameters and FLOPs of configs or trained models, attention included."""

import argparse
from pathlib import Path
from typing import Any

from dsanet_mmdet.cli import options
from dsanet_mmdet.runs.config_files import apply_overrides, list_shipped_configs
from dsanet_mmdet.runs.run_directory import CONFIG, RunDirectory
from dsanet_mmdet.runs.zoo import find_zoo_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add('configs', nargs='+', metavar='CONFIG', help='a config, a run directory, or another model that `predict` takes')
    add(
        '--shape',
        type=options.parse_positive_int,
        nargs=2,
        metavar=('H', 'W'),
        help="the input (default: the config's largest)",
    )
    options.add_override_flag(parser)


def run(args: argparse.Namespace) -> None:
    from dsanet_mmdet.config.resolve import resolve_defaults
    from dsanet_mmdet.runtime.complexity import measure_complexity

    print('| Config | Input | Parameters | GFLOPs |\n| --- | --- | --- | --- |')
    for name in args.configs:
        cfg = resolve_defaults(_load_any_config(name, args))
        height, width = args.shape or _get_input_shape(cfg)
        parameters, multiply_adds = measure_complexity(cfg, height, width)
        print(f'| {name} | {height}x{width} | {parameters:,} | {multiply_adds / 1e9:.2f} |')


def _load_any_config(name: str, args: argparse.Namespace) -> Any:
    """Return the config `name`, or that of the run directory, checkpoint, shared model or zoo model `name`."""
    from dsanet_mmdet.training.upgrading import build_stock_config

    if Path(name).is_dir() and (run_directory := RunDirectory(name)).find(CONFIG):
        return options.load_run_config(run_directory, args)
    if Path(name).is_dir() or '://' in name or name.endswith(('.pth', '.safetensors')):
        return apply_overrides(build_stock_config(name)[0], options.parse_overrides(args.cfg_options))
    is_shipped = any(path.stem == name for path in list_shipped_configs().values())
    return options.load_named_config(
        listed.config if not is_shipped and (listed := find_zoo_model(name)) else name, args
    )


def _get_input_shape(cfg: dict) -> list[int]:
    from dsanet_mmdet.config import parts

    steps = parts.find_steps(cfg, 'test', 'train')
    if crop := next((step['crop_size'] for step in steps if isinstance(step.get('crop_size'), int)), None):
        return [crop, crop]
    scales = (step['scale'] for step in steps if 'scale' in step)
    scale = cfg.get('viewing', {}).get('tile') or next(scales, (1333, 800))
    return [-(-side // 32) * 32 for side in sorted(scale)]
