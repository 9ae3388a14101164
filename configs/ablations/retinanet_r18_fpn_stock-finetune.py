# The peer of the fine-tuning configs: stock RetinaNet, on a recipe tuned for small sets.
_base_ = '../retinanet_r50_fpn_1x_coco.py'

model = dict(
    backbone=dict(
        depth=18, init_cfg=dict(checkpoint='hf://timm/resnet18.tv_in1k@bbd144b3e5565108aad885f145491d11bc6ce807')
    ),
    neck=dict(in_channels=[64, 128, 256, 512], out_channels=128),
    bbox_head=dict(type='RetinaHead', in_channels=128, feat_channels=128, norm_cfg=dict(type='GN', num_groups=32)),
)

auto_defaults = dict(scale=(416, 320))
train_pipeline = _base_.train_pipeline
train_pipeline[2].scale = 'auto'
test_pipeline = _base_.test_pipeline
test_pipeline[1].scale = 'auto'

train_dataloader = dict(
    dataset=dict(pipeline=train_pipeline, filter_cfg=dict(filter_empty_gt=False, min_size=0)),
)
max_cpu_batch = 16
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader

train_cfg = dict(max_epochs=8, val_interval=3)
optim_wrapper = dict(
    optimizer=dict(_delete_=True, type='AdamW', lr=5e-4, weight_decay=0.05),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.2))),
    clip_grad=dict(max_norm=35),
)
auto_scale_lr = dict(base_batch_size=4)
param_scheduler = [
    dict(type='LinearLR', start_factor=0.01, by_epoch=False, end=20),
    dict(type='CosineAnnealingLR', by_epoch=False, eta_min=0),
]
