"""Tells OpenMMLab's registries where our types are. A registry imports its locations at its next lookup."""

from functools import partial
from types import ModuleType

from wrapt import register_post_import_hook

from dsanet_mmdet.compat.registry_imports import add_location

RUNNER_LOCATION = {'RUNNERS': 'dsanet_mmdet.training.runner'}
# A registry looks in its parent too, but never imports the parent's locations.
LOCATIONS = {
    'mmengine.registry': RUNNER_LOCATION,
    'mmdet.registry': {
        **RUNNER_LOCATION,
        'DATASETS': 'dsanet_mmdet.data.dataset',
        'METRICS': 'dsanet_mmdet.evaluation.metric',
        'MODELS': 'dsanet_mmdet.models',
        'OPTIMIZERS': 'dsanet_mmdet.training.muon',
        'TRANSFORMS': 'dsanet_mmdet.data.transforms',
    },
    'mmpretrain.registry': {
        **RUNNER_LOCATION,
        'DATASETS': 'dsanet_mmdet.data.class_directories',
        'MODELS': 'dsanet_mmdet.models.classifiers',
    },
}


def install() -> None:
    """Add our `LOCATIONS` to each registry, as soon as its module is imported."""
    for module_name, locations in LOCATIONS.items():
        register_post_import_hook(partial(_add_locations, locations), module_name)


def _add_locations(locations: dict[str, str], registries: ModuleType) -> None:
    for name, location in locations.items():
        add_location(getattr(registries, name), location)
