"""One file per upstream fault. Each says what breaks, and when the file can go."""

from wrapt import register_post_import_hook

# A remedy is imported and applied as soon as the module that it repairs has been imported.
REMEDIES = {
    'mmcv': 'missing_ops:install_fallback_ops',
    'mmcv.ops.carafe': 'differentiable_ops:replace_functions',
    'mmcv.ops.deform_conv': 'differentiable_ops:replace_functions',
    'mmcv.ops.deform_roi_pool': 'differentiable_ops:replace_functions',
    'mmcv.ops.masked_conv': 'differentiable_ops:replace_functions',
    'mmcv.ops.modulated_deform_conv': 'differentiable_ops:replace_functions',
    'mmcv.ops.multi_scale_deform_attn': 'differentiable_ops:replace_functions',
    'mmcv.ops.sync_bn': 'sync_batch_norm:register_replacement',
    'mmcv.utils.ext_loader': 'find_loader:supply_find_loader',
    'mmdet.models.dense_heads.ssd_head': 'ssd_head:supply_loss_cls',
    'mmdet.models.roi_heads.mask_heads.fcn_mask_head': 'mask_pasting:tolerate_outside_boxes',
    'mmengine.utils.dl_utils.misc': 'find_loader:supply_find_loader',
    'mmengine.runner.checkpoint': 'checkpoint_loading:allow_stock_checkpoints',
    'mmengine.runner': 'hub_weights:register_scheme',
    'mmengine.visualization.vis_backend': 'mlflow_backend:repair',
    'mmpretrain.utils.dependency': 'transformers5:disable_multimodal',
    'multiprocessing.spawn': 'worker_imports:import_package_in_workers',
}


def install() -> None:
    for module_name, remedy in REMEDIES.items():
        register_post_import_hook(f'{__name__}.{remedy}', module_name)
