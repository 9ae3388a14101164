"""Substitutes our loops, optimizer wrapper and hooks in a config, so that the stored config names what runs.

A stored config is resolved again for other flags and devices, so each function also accepts its own output.
"""

from mmengine.config import Config

from dsanet_mmdet.config import batch, parts
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.nested import get_type_name

EPOCH_LOOP, ITER_LOOP, TIMED_LOOP = 'DSAEpochLoop', 'DSAIterLoop', 'DSATimedLoop'
TRAIN_LOOPS = {
    **dict.fromkeys(('EpochBasedTrainLoop', EPOCH_LOOP, TIMED_LOOP), EPOCH_LOOP),
    **dict.fromkeys(('IterBasedTrainLoop', ITER_LOOP), ITER_LOOP),
}
REPLACEABLE_WRAPPERS = ('', 'OptimWrapper', 'AmpOptimWrapper', 'ScalingOptimWrapper')
FUSABLE_OPTIMIZERS = ('SGD', 'Adam', 'AdamW')
DEFAULT_LOG_INTERVAL = 10  # That of mmengine's LoggerHook


def substitute_for_training(cfg: Config, device_type: str) -> None:
    """Change `cfg` in place, for a training run on devices of `device_type`."""
    if cfg.get('train_cfg'):
        accumulation_steps = batch.count_micro_batches(cfg, device_type)
        _substitute_train_loop(cfg, accumulation_steps)
        _substitute_optim_wrapper(cfg, device_type, accumulation_steps)
    substitute_for_testing(cfg)


def substitute_for_testing(cfg: Config) -> None:
    """Change the evaluation loops and the hooks of `cfg` in place."""
    tiling = {name: cfg.viewing.get(name) for name in ('tile', 'largest_object')}
    for name, loop_type in (('val_cfg', 'ValLoop'), ('test_cfg', 'TestLoop')):
        if cfg.get(name) is not None and tiling['tile']:
            cfg[name] = dict(type=f'Tiled{loop_type}', **tiling)
        elif get_type_name(cfg.get(name) or {}) == f'Tiled{loop_type}':
            cfg[name] = dict(type=loop_type)
    _substitute_hooks(cfg)


def _substitute_train_loop(cfg: Config, accumulation_steps: int) -> None:
    loop = cfg.train_cfg
    old_type = get_type_name(loop) or ('EpochBasedTrainLoop' if loop.get('by_epoch') else 'IterBasedTrainLoop')
    if old_type not in TRAIN_LOOPS and not cfg.get('minutes'):
        if accumulation_steps > 1:
            raise UserError(
                f'--accumulate and max_cpu_batch need EpochBasedTrainLoop or IterBasedTrainLoop, not {old_type}.'
            )
        return
    for name in ('by_epoch', 'minutes', 'schedule_epochs'):
        loop.pop(name, None)
    loop.update(type=TRAIN_LOOPS.get(old_type), accumulation_steps=accumulation_steps)
    if cfg.get('minutes'):
        loop.update(type=TIMED_LOOP, minutes=cfg.minutes, schedule_epochs=cfg.get('schedule_epochs', loop.max_epochs))
        cfg.merge_from_dict({'default_hooks.param_scheduler': None})  # That loop steps the schedulers itself.
    elif old_type == TIMED_LOOP:
        cfg.default_hooks.param_scheduler = dict(type='ParamSchedulerHook')


def _substitute_optim_wrapper(cfg: Config, device_type: str, accumulation_steps: int) -> None:
    wrapper = cfg.get('optim_wrapper') or {}
    if 'optimizer' not in wrapper:
        return
    if get_type_name(wrapper) not in REPLACEABLE_WRAPPERS:
        if cfg.precision == 'fp16' or accumulation_steps > 1:
            raise UserError(f"fp16 and --accumulate need optim_wrapper.type='OptimWrapper', not {wrapper['type']}.")
        return
    optimizer = wrapper['optimizer']
    if get_type_name(wrapper) == 'ScalingOptimWrapper':  # The user may have changed the optimizer in a stored config.
        optimizer.pop('precision', None)
        if optimizer['type'] not in FUSABLE_OPTIMIZERS or 'foreach' in optimizer:
            optimizer.pop('fused', None)
    for name in ('loss_scale', 'dtype'):
        wrapper.pop(name, None)
    wrapper.update(type='ScalingOptimWrapper', scales_loss=cfg.precision == 'fp16')
    # A fused step also spares fp16's loss scaler a synchronisation with the GPU.
    if device_type in ('cpu', 'cuda') and optimizer['type'] in FUSABLE_OPTIMIZERS and 'foreach' not in optimizer:
        optimizer.setdefault('fused', True)
    if optimizer['type'] == 'MuonAdamW':
        optimizer['precision'] = cfg.precision


def _substitute_hooks(cfg: Config) -> None:
    hooks = dict(cfg.get('default_hooks') or {})
    checkpoint = hooks.get('checkpoint', dict(type='CheckpointHook', interval=1))
    if checkpoint and get_type_name(checkpoint) in ('CheckpointHook', 'SafeCheckpointHook'):
        is_remote = '://' in (checkpoint.get('out_dir') or '')
        hooks['checkpoint'] = {**checkpoint, 'type': 'CheckpointHook' if is_remote else 'SafeCheckpointHook'}
    has_val_labels = parts.packs_original_boxes(cfg, 'val')
    added = dict(
        patience=dict(type='PatienceHook', patience=cfg.patience) if cfg.get('patience') else None,
        finite_loss=dict(type='FiniteLossHook', precision=cfg.precision),
        seed_step=dict(type='SeedStepHook'),
        share_buffers=dict(type='ShareBuffersHook'),
        validate_on_resume=dict(type='ValidateOnResumeHook'),
        cache_weights=dict(type='CacheWeightsHook'),
        gamma=dict(type='GammaHook', interval=(hooks.get('logger') or {}).get('interval', DEFAULT_LOG_INTERVAL)),
        val_loss=dict(type='ValLossHook', tile=cfg.viewing.get('tile')) if has_val_labels else None,
        results=dict(type='ResultsHook'),
    )
    # Hooks of equal priority run in this order, which a stored config has lost by sorting its keys.
    cfg.default_hooks = {name: hook for name, hook in hooks.items() if name not in added}
    cfg.default_hooks.update({name: hook for name, hook in added.items() if hook})
