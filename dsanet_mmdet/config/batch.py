"""The global batch, and the learning rate that goes with it."""

import math

from mmengine.config import Config

from dsanet_mmdet.errors import UserError

# Their steps do not grow with the gradient, so their learning rate follows the root of the batch size.
ADAPTIVE_OPTIMIZERS = ('adam', 'rmsprop', 'adagrad', 'lamb', 'lion', 'adan')


def get_global_batch_size(cfg: Config, devices: int) -> int:
    """Return the number of images per optimizer step, for `cfg` on a number of `devices`."""
    return cfg.train_dataloader.batch_size * devices * cfg.optim_wrapper.get('accumulative_counts', 1)


def get_recipe_batch_size(cfg: Config) -> int | None:
    """Return the global batch size for which the learning rate of `cfg` is set, or None."""
    return (cfg.get('auto_scale_lr') or {}).get('base_batch_size')


def resolve_batch_size(cfg: Config, devices: int, requested_size: int | None, scales_lr: bool) -> None:
    """Divide the global batch, `requested_size` if given, among `devices`.

    With `scales_lr`, scale the learning rate of `cfg` and disable `auto_scale_lr`, so that it is scaled only once.
    """
    divisor, tuned_for = devices * cfg.optim_wrapper.get('accumulative_counts', 1), get_recipe_batch_size(cfg)
    scales_lr = scales_lr or (cfg.get('auto_scale_lr') or {}).get('enable', False)
    if tuned_for is None and (cfg.train_dataloader.get('batch_size') == 'auto' or (scales_lr and not requested_size)):
        raise UserError("batch_size='auto' and scaling the learning rate need auto_scale_lr.base_batch_size.")
    if cfg.train_dataloader.get('batch_size') == 'auto':
        cfg.train_dataloader.batch_size = max((tuned_for or 0) // divisor, 1)
    if requested_size and requested_size % divisor:
        raise UserError(
            f'The global batch is {requested_size}. Make --batch-size a multiple of {divisor}, the '
            'number of devices times accumulative_counts.'
        )
    if requested_size:
        tuned_for, cfg.train_dataloader.batch_size = (
            tuned_for or get_global_batch_size(cfg, devices),
            requested_size // divisor,
        )
    if scales_lr and tuned_for:
        batch, optimizer = get_global_batch_size(cfg, devices), cfg.optim_wrapper.optimizer
        is_adaptive = any(name in str(optimizer.type).lower() for name in ADAPTIVE_OPTIMIZERS)
        optimizer.lr *= (batch / tuned_for) ** (0.5 if is_adaptive else 1)
        cfg.auto_scale_lr = dict(enable=False, base_batch_size=batch)


def count_micro_batches(cfg: Config, device: str) -> int:
    """Return the number of accumulation steps for `cfg` on `device`.

    On a CPU a large batch is no faster, and running out of memory kills the process without a message.
    """
    limit = cfg.get('max_cpu_batch') if device == 'cpu' else None
    return cfg.get('accumulate') or (math.ceil(cfg.train_dataloader.batch_size / limit) if limit else 1)
