"""Selects the network's input size, and whether images are processed whole or in tiles."""

from typing import Any, NamedTuple

import numpy as np
from mmengine.config import Config

from dsanet_mmdet.config.facts import DataFacts
from dsanet_mmdet.config.parts import find_datasets, find_steps
from dsanet_mmdet.data.geometry import compute_zooms
from dsanet_mmdet.data.preprocessing import RESIZES, Size
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.nested import get_type_name

TARGET_BOX_SIDE = 32  # Four cells of P3
MIN_BOX_SIDE = 24  # For the smallest class, in a large image
CELL, MAX_ENLARGEMENT = 8, 4  # Only objects that are all smaller than a cell are enlarged.
MAX_ZOOM = 2.5
MIN_TILING_GAIN = 1.25
MIN_LONG_SIDE = 320
SIZE_DIVISOR = 32
IMAGE_CACHE_BYTES = 2**30  # Of decoded images, for each device


class Fit(NamedTuple):
    scale: Size
    zoom_range: tuple[float, float] | None = None  # Only for images that are too large to be seen whole


def list_scales(pipeline: Any) -> list[Any]:
    """Return the distinct `scale` values of the steps of `pipeline`."""
    stated = [tuple(step['scale']) for step in pipeline or () if isinstance(step.get('scale'), list | tuple)]
    return [scale for index, scale in enumerate(stated) if scale not in stated[:index]]


def force_scale(cfg: Config, scale: Size) -> None:
    """Set `scale` in every resize step of `cfg`. They must all have had the same scale."""
    if not (sized := _find_single_scale_steps(cfg)):
        raise UserError("--image-size needs pipelines that all resize to one scale. Edit this config's instead.")
    for step in sized:
        step['scale'] = scale


def get_shared_scale(cfg: Config) -> Size | None:
    """Return the resize scale shared by all pipelines of `cfg`, or None."""
    return next(iter(list_scales(_find_single_scale_steps(cfg))), None)


def _find_single_scale_steps(cfg: Config) -> list[dict]:
    sized = [step for step in find_steps(cfg) if isinstance(step.get('scale'), list | tuple | str)]
    varies = len(list_scales(sized)) > 1 or any('scales' in step or 'zoom_range' in step for step in find_steps(cfg))
    return [] if varies else sized


def can_tile(cfg: Config) -> bool:
    """Return whether the training pipeline of `cfg` can be converted to tiles."""
    kinds = list(map(get_type_name, training := find_steps(cfg, 'train')))
    return 'RandomZoom' in kinds and not any(step.get('with_mask') or step.get('with_seg') for step in training)


def fit_scale(default: Size, data: DataFacts, may_tile: bool, min_long_side: int | None = None) -> Fit:
    """Return the `default` scale, enlarged for small objects in `data` up to the images' own size.

    With `may_tile`, the result may be tiled. The long side is at least `min_long_side`.
    """
    # AP is a mean over the classes, so a rare class of small objects counts as much as any other.
    small, large = np.quantile(data.compute_class_sides(default), [0.25, 0.75])
    # The large objects must still fit in a training crop.
    target_zoom = min(TARGET_BOX_SIDE / small, max(default) / large)
    zoom = min(np.clip(target_zoom, 1, MAX_ZOOM), 1 / np.median(compute_zooms(default, data.image_sizes)))
    whole = Fit(_multiply_scale(default, max(zoom, (min_long_side or MIN_LONG_SIDE) / max(default))))
    if not may_tile:
        return whole
    tiled = _fit_scale_to_objects(default, data, whole.scale)
    return (
        tiled
        if data.compute_class_sides(*tiled).min() > MIN_TILING_GAIN * data.compute_class_sides(*whole).min()
        else whole
    )


def apply_fit(cfg: Config, fit: Fit, crop_side: int) -> None:
    """Write `fit` into the steps of `cfg` whose scale is 'auto'. Training tiles are `crop_side` pixels wide."""
    for step in (step for step in find_steps(cfg) if step.get('scale') == 'auto'):
        step['scale'] = fit.scale
        if fit.zoom_range and get_type_name(step) in RESIZES:
            step.update(type='ResizeAnyShape', zoom_range=fit.zoom_range)
        elif fit.zoom_range and step.pop('max_side', None):
            step.update(type='RandomTile', zoom_range=fit.zoom_range, side=crop_side)
    for pipeline in (dataset.get('pipeline') or [] for dataset in find_datasets(cfg, 'train')):
        if list(map(get_type_name, pipeline[:3])) == ['LoadImageFromFile', 'LoadAnnotations', 'RandomTile']:
            workers = max(cfg.train_dataloader.get('num_workers', 0), 1)
            pipeline[0].update(type='LoadCheckedImage', keep_bytes=IMAGE_CACHE_BYTES // workers)


def count_effective_images(cfg: Config, data: DataFacts) -> float:
    """Return the number of training images in `data`. If `cfg` tiles them, each counts by its area."""
    if not (tiles := [step for step in find_steps(cfg, 'train') if get_type_name(step) == 'RandomTile']):
        return len(data.image_sizes)
    zooms = compute_zooms(tiles[0]['scale'], data.image_sizes, tiles[0]['zoom_range'])
    return float((data.image_sizes.prod(1) * zooms**2).sum() / np.prod(cfg.auto_defaults.scale))


def _fit_scale_to_objects(default: Size, data: DataFacts, scale: Size) -> Fit:
    """Enlarge `scale` until the smallest class of `data` is large enough, or the largest would exceed a crop."""
    original_sides = data.compute_class_sides(scale, (1, 1))
    limits = (0, min(2 * CELL / original_sides.max(), MAX_ENLARGEMENT) if original_sides.max() < CELL else 1)
    for zoom in max(scale) / max(default) * 1.03 ** np.arange(1, 200):
        sides = data.compute_class_sides(scale, limits)
        if sides.min() >= min(MIN_BOX_SIDE, 0.99 * limits[1] * original_sides.min()) or sides.max() > max(default):
            break
        scale = _multiply_scale(default, zoom)
    zooms = compute_zooms(scale, data.image_sizes, limits)
    return Fit(scale, (round(float(zooms.min()), 4), round(float(zooms.max()), 4)))


def _multiply_scale(scale: Size, zoom: float) -> Size:
    long, short = (SIZE_DIVISOR * round(side * zoom / SIZE_DIVISOR) for side in scale)
    return long, short
