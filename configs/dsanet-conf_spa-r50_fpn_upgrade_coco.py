# NOT TRAINED ON FULL COCO: one epoch that adds all three parts to the RetinaNet-R50 of mmdet's model zoo.
# `dsanet upgrade` puts other models into this recipe.
_base_ = './dsanet-conf_spa-r50_fpn_1x_coco.py'

load_from = (
    'https://download.openmmlab.com/mmdetection/v2.0/retinanet/retinanet_r50_fpn_1x_coco/'
    'retinanet_r50_fpn_1x_coco_20200130-c2398f9e.pth'
)
model = dict(neck=dict(attention=dict(gamma=1.0, zero_value=True, cosine_scale=8.0)))

# The size at which that model was trained
train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
train_pipeline[2].scale = test_pipeline[1].scale = (1333, 800)
train_dataloader = dict(dataset=dict(pipeline=train_pipeline, filter_cfg=dict(filter_empty_gt=False, min_size=0)))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader

# Six epochs for 200 images, and one for COCO
auto_defaults = dict(max_epochs=6)
train_cfg = dict(max_epochs='auto')

# What has been trained moves slowly, and the new parts and the class predictors ten times as fast.
optim_wrapper = dict(
    optimizer=dict(_delete_=True, type='AdamW', lr=2e-5, weight_decay=0.05),
    paramwise_cfg=dict(
        custom_keys={name: dict(lr_mult=10) for name in ('.gate.', '.attention.', 'retina_conf', '_cls.', 'fc_reg')}
    ),
    clip_grad=dict(max_norm=35),
)
auto_scale_lr = dict(base_batch_size=8)
param_scheduler = [
    dict(type='LinearLR', start_factor=0.01, by_epoch=False, end=500),
    dict(type='CosineAnnealingLR', by_epoch=False, eta_min=0),
]
default_hooks = dict(checkpoint=dict(max_keep_ckpts=2))
