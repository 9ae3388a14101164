"""The length of a run, and the learning-rate schedule that fits it."""

from collections.abc import Callable, Sequence

from dsanet_mmdet.errors import UserError
from dsanet_mmdet.nested import get_type_name

REFERENCE_IMAGES = 200  # The default number of epochs is for this many.
MAX_STRETCH = 3
MAX_WARMUP_FRACTION = 0.25
WARMUPS = ('Linear', 'Constant', 'QuadraticWarmup')
# These are set by their span and the fields below. Others have a rate for each step, which cannot be stretched.
STRETCHABLE = (*WARMUPS, 'MultiStep', 'Step', 'CosineAnnealing', 'CosineRestart', 'Poly', 'OneCycle')
DURATIONS = ('T_max', 'step_size', 'total_steps', 'milestones', 'periods')


def fit_epoch_count(default: int, images: float) -> int:
    """Scale `default` epochs to a number of `images`, so that the step count grows with its square root."""
    return max(round(default * min((REFERENCE_IMAGES / images) ** 0.5, MAX_STRETCH)), 1)


def fit_schedule(schedulers: Sequence[dict], stretch: float, epoch_length: int, max_iters: int) -> list[dict]:
    """Return `schedulers` for a run `stretch` times as long, with warm-up limited to a quarter of `max_iters`.

    Stretched schedulers count in iterations, because their milestones fall within epochs. A warm-up that
    counts in iterations stabilises the optimizer, and so keeps its length in a longer run.
    """
    warmup_ends = {}
    for scheduler in filter(_is_warmup, schedulers):
        end = scheduler['end'] * (epoch_length if scheduler.get('by_epoch', True) else 1)
        target_end = round(end * stretch) if scheduler.get('by_epoch', True) else end
        warmup_ends[end] = min(target_end, int(max_iters * MAX_WARMUP_FRACTION))
    if stretch == 1 and all(old == new for old, new in warmup_ends.items()):
        return list(schedulers)

    def map_iteration(iteration: float) -> int:
        return warmup_ends.get(iteration, round(iteration * stretch))

    fitted = [_rescale_scheduler(scheduler, map_iteration, stretch, epoch_length) for scheduler in schedulers]
    # LinearLR would stay at its start factor permanently if its span were one step.
    return [new for old, new in zip(schedulers, fitted, strict=True) if _get_duration(new) > _is_warmup(old)]


def _is_warmup(scheduler: dict) -> bool:
    rises = scheduler.get('start_factor', 0) < scheduler.get('end_factor', 1)
    return (
        get_type_name(scheduler).startswith(WARMUPS) and scheduler.get('begin', 0) == 0 and 'end' in scheduler and rises
    )


def _get_duration(scheduler: dict) -> float:
    return scheduler.get('end', float('inf')) - scheduler.get('begin', 0)


def _rescale_scheduler(
    scheduler: dict, map_iteration: Callable[[float], int], stretch: float, epoch_length: int
) -> dict:
    if not get_type_name(scheduler).startswith(STRETCHABLE):
        if stretch != 1:
            raise UserError(
                f'The length of the run cannot stretch {get_type_name(scheduler)}. Set train_cfg.max_epochs instead.'
            )
        return scheduler
    unit = epoch_length if scheduler.get('by_epoch', True) else 1
    begin = scheduler.get('begin', 0)

    def map_duration(steps: float) -> int:
        return max(map_iteration((begin + steps) * unit) - map_iteration(begin * unit), 1)

    rescaled = {**scheduler, 'by_epoch': False}
    rescaled.pop('convert_to_iter_based', None)
    for name, value in scheduler.items():
        if name in ('begin', 'end'):
            rescaled[name] = map_iteration(value * unit)
        elif name in DURATIONS and value is not None:
            rescaled[name] = (
                [map_duration(steps) for steps in value] if isinstance(value, Sequence) else map_duration(value)
            )
    return rescaled
