"""The settings outside `param_scheduler` that divide a run into stages, by counting epochs."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from mmengine.config import Config

from dsanet_mmdet.nested import get_type_name, iter_sections

# The name of each setting, and its value for the start of the run
STAGE_SETTINGS = {
    'switch_epoch': 0,  # PipelineSwitchHook
    'num_last_epochs': 0,  # YOLOXModeSwitchHook
    'initial_epoch': 0,  # TOOD's first assigner
    'begin_epoch': 0,  # EMAHook
    'action_epoch': 1,  # mmpretrain's SwitchRecipeHook
    'epoch_queue_starts': 0,  # mmpretrain's SwAVHook
    'warmup_epochs': 0,  # mmpretrain's WarmupParamHook
    'save_begin': 0,  # CheckpointHook
    'val_begin': 1,
    'dynamic_intervals': 0,
}
YOLOX_DEFAULT_LAST_EPOCHS = 15


def stretch_stages(cfg: Config, current_epochs: int, new_epochs: int) -> None:
    """Stretch the `STAGE_SETTINGS` of `cfg` from a run of `current_epochs` to one of `new_epochs`.

    `cfg.schedule_stages` keeps their values for `cfg.schedule_epochs`, so that repeated stretching rounds only once.
    """
    recipe_epochs, originals = cfg.schedule_epochs, dict[str, list]()
    stored = {name: iter(values) for name, values in cfg.get('schedule_stages', {}).items()}
    for section, name in _find_stage_settings(cfg):
        value = section[name]
        original = next(stored.get(name, iter(())), value)
        is_edited = bool(stored) and _stretch_value(name, original, recipe_epochs, current_epochs) != value
        original = _stretch_value(name, value, current_epochs, recipe_epochs) if is_edited else original
        section[name] = _stretch_value(name, original, recipe_epochs, new_epochs)
        originals.setdefault(name, []).append(original)
    cfg.update({'schedule_stages': originals} if originals else {})
    recipes = [section for section, name in _find_stage_settings(cfg) if name == 'action_epoch']
    for earlier, later in pairwise(sorted(recipes, key=lambda recipe: recipe['action_epoch'])):
        later['action_epoch'] = max(later['action_epoch'], earlier['action_epoch'] + 1)  # Its hook refuses a tie.


def _find_stage_settings(cfg: Config) -> Iterator[tuple[dict, str]]:
    for section in iter_sections([cfg.get(key) for key in ('model', 'train_cfg', 'default_hooks', 'custom_hooks')]):
        if get_type_name(section) == 'YOLOXModeSwitchHook':
            section.setdefault('num_last_epochs', YOLOX_DEFAULT_LAST_EPOCHS)
        if section.get('by_epoch', True):
            yield from ((section, name) for name in STAGE_SETTINGS if section.get(name))


def _stretch_value(name: str, value: Any, old_epochs: int, new_epochs: int) -> Any:
    """A boundary that lies inside the run stays inside it, so that each stage gets at least one epoch."""
    if isinstance(value, list):
        return [(_stretch_value(name, milestone, old_epochs, new_epochs), interval) for milestone, interval in value]
    elapsed = value - STAGE_SETTINGS[name]
    stretched = round(elapsed * new_epochs / old_epochs)
    return STAGE_SETTINGS[name] + (min(max(stretched, 1), new_epochs - 1) if 0 < elapsed < old_epochs else stretched)
