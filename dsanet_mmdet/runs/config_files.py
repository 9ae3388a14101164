"""Finds, loads and writes out configs."""

from pathlib import Path
from typing import Any

from dsanet_mmdet.errors import UserError, suggest_nearest
from dsanet_mmdet.nested import iter_sections

PACKAGE = Path(__file__).resolve().parent.parent
# A wheel has the configs inside the package, and a checkout has them beside it.
CONFIGS = PACKAGE / 'configs' if (PACKAGE / 'configs').is_dir() else PACKAGE.parent / 'configs'

# The bases' variables. Their values have been copied to where they count, so editing them would do nothing.
INLINED_VARIABLES = {'backend_args', 'data_root', 'dataset_type', 'img_scales', 'vis_backends', 'devices'}
INLINED_VARIABLES |= {'train_pipeline', 'test_pipeline', 'image_scale', 'no_workers', 'laterals', 'load_steps'}
FLAG_FOR_VARIABLE = {'data_root': '--data', 'image_scale': '--image-size', 'devices': 'tools/dist_train.sh'}


def list_shipped_configs() -> dict[str, Path]:
    """Return the path of each shipped config by its name, such as 'detectors/NAME' in a subdirectory."""
    paths = sorted(CONFIGS.rglob('*.py'), key=lambda path: (path.parent, path.name))
    names = {path.relative_to(CONFIGS).with_suffix('').as_posix(): path for path in paths}
    return {name: path for name, path in names.items() if '_base_' not in name}


def find_config(name: str | Path) -> Path:
    """Return the file `name`, or else the shipped config of that name."""
    if Path(name).is_file():
        return Path(name)
    shipped = list_shipped_configs()
    config_name = Path(name).as_posix().removeprefix('configs/').removesuffix('.py')
    for known, path in shipped.items():
        if config_name in (known, path.stem):
            return path
    raise UserError(
        f'{name} is neither a file nor a shipped config. The nearest name is {suggest_nearest(config_name, shipped)}, '
        'and `dsanet config` lists them all.'
    )


def load_config(name: str | Path, options: dict[str, Any] | None = None) -> Any:
    """Return the config file or shipped config `name`, with the overrides in `options` applied."""
    from mmengine.config import Config

    from dsanet_mmdet.runs.python_configs import replace_types_with_names

    path = find_config(name)
    try:
        cfg = Config.fromfile(path)
        if 'model' in cfg and Config._is_lazy_import(str(path)):
            cfg = replace_types_with_names(cfg)
    except Exception as error:  # A config is a program, and can fail in any way.
        cause: BaseException = error
        while str(cause).startswith('Failed to import') and cause.__context__:  # mmengine's message hides the cause.
            cause = cause.__context__
        advice = ' Check PYTHONPATH, and run `dsanet doctor`.' if isinstance(cause, ImportError) else ''
        raise UserError(f'Cannot load the config {path}: {type(cause).__name__}: {cause}.{advice}') from error
    if 'model' not in cfg:
        raise UserError(f'The config {path} has no `model`. `dsanet config` lists complete ones.')
    return apply_overrides(cfg, options or {})


def apply_overrides(cfg: Any, options: dict[str, Any]) -> Any:
    """Merge the dotted keys of `options` into `cfg`, and return it. A key without any effect is an error."""
    if spent := INLINED_VARIABLES.intersection(key.partition('.')[0] for key in options):
        remedy = FLAG_FOR_VARIABLE.get(min(spent), 'the setting that it was copied to, which `dsanet config` shows')
        raise UserError(f'{min(spent)} is only a variable of the config, so setting it does nothing. Use {remedy}.')
    if any(key.endswith('max_per_img') for key in options):
        options = {'max_detections': None, **options}
    try:
        cfg.merge_from_dict(options)
    except (KeyError, TypeError) as error:
        raise UserError(f'--cfg-options does not fit {cfg.filename}: {error}') from error
    return cfg


def format_config(cfg: Any, is_tidy: bool = True) -> str:
    """Return `cfg` as Python source, with its bases inlined. `is_tidy` also formats it, which is slow."""
    from mmengine.config import Config

    settings = {key: value for key, value in cfg.to_dict().items() if key not in INLINED_VARIABLES}
    for section in iter_sections(settings):
        section.pop('_delete_', None)
        if section.get('_scope_', '') in (None, settings.get('default_scope')):
            del section['_scope_']
    if settings.get('default_scope') and 'model' in settings:  # So that `MODELS.build` needs no runner to set it
        settings['model'].setdefault('_scope_', settings['default_scope'])
    # Only text has double braces, and mmengine would take them for a template when it reads the file.
    return Config(settings, format_python_code=is_tidy).pretty_text.replace('{{', r'\x7b\x7b')
