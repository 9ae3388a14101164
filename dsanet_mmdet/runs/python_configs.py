"""Turns one of mmengine's pure-Python configs, whose types are imported classes, into one with names."""

from importlib import import_module
from typing import Any

from mmengine.config import Config
from mmengine.registry import Registry

LIBRARIES = ('mmdet', 'mmpretrain', 'mmengine', 'mmcv', 'torch')


def replace_types_with_names(cfg: Config) -> Config:
    """Return `cfg` with each class or function replaced by its registered name."""
    kind = cfg.model['type']
    scope = cfg.get('default_scope') or (
        'mmpretrain' if getattr(kind, '__module__', '').startswith('mmpretrain') else 'mmdet'
    )
    registries = [
        member for member in vars(import_module(f'{scope}.registry')).values() if isinstance(member, Registry)
    ]

    imports = ['dsanet_mmdet']

    def replace_types(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: replace_types(value[key]) for key in value}  # Indexing imports what the config names.
        if isinstance(value, list | tuple):
            return type(value)(map(replace_types, value))
        if callable(value) and value.__module__.partition('.')[0] not in LIBRARIES:
            imports.append(value.__module__)  # Which registers it, also when the stored config is read
        return _get_registered_name(value, registries) if callable(value) else value

    settings = {key: replace_types(cfg[key]) for key in cfg.to_dict()}
    settings |= {'default_scope': scope, 'custom_imports': dict(imports=list(dict.fromkeys(imports)))}
    return Config(settings, filename=cfg.filename)


def _get_registered_name(kind: Any, registries: list[Registry]) -> str:
    """Return the name of `kind` in `registries`, or else its dotted import path."""
    if kind.__module__ == 'mmcv.ops.nms':  # mmcv looks those up itself.
        return kind.__name__
    for registry in registries:
        known = {**(registry.parent.module_dict if registry.parent else {}), **registry.module_dict}
        if names := [name for name, other in known.items() if other is kind]:
            return kind.__name__ if kind.__name__ in names else names[0]
    return f'{kind.__module__}.{kind.__qualname__}'
