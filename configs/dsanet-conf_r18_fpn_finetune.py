# For a small set of your own, in minutes on a CPU: dsanet train dsanet-conf_r18_fpn_finetune --data DIR
_base_ = './dsanet-conf-plus_r50_fpn_1x_coco.py'

model = dict(
    backbone=dict(
        depth=18,
        norm_eval=False,
        init_cfg=dict(checkpoint='hf://timm/resnet18.tv_in1k@bbd144b3e5565108aad885f145491d11bc6ce807'),
    ),
    neck=dict(fpn=dict(in_channels=[64, 128, 256, 512], out_channels=96)),
    bbox_head=dict(in_channels=96, feat_channels=96, stacked_convs=3, norm_cfg=dict(num_groups=12)),
)

# Each 'auto' is fitted to the training data, starting from these. With `fit_to_data = None` it is just these.
auto_defaults = dict(scale=(416, 320), max_epochs=18)
fit_to_data = dict()
train_cfg = dict(max_epochs='auto', val_interval=3)

train_pipeline = _base_.train_pipeline
train_pipeline[2] = dict(type='RandomZoom', scale='auto', ratio_range=(0.8, 1.2), max_side=512)
test_pipeline = _base_.test_pipeline
test_pipeline[1].scale = 'auto'
tta_pipeline = None  # --tta flips, at this size

train_dataloader = dict(
    # Images without objects teach the background.
    dataset=dict(pipeline=train_pipeline, filter_cfg=dict(filter_empty_gt=False, min_size=0)),
)
max_cpu_batch = 16
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader

optim_wrapper = dict(optimizer=dict(lr=3e-3))
auto_scale_lr = dict(base_batch_size=4)
param_scheduler = _base_.param_scheduler
param_scheduler[0].end = 20
default_hooks = dict(checkpoint=dict(max_keep_ckpts=5))
