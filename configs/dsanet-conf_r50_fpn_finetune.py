# For a small set of your own, on a GPU: the R18 recipe with a larger model, larger images and more epochs.
_base_ = './dsanet-conf_r18_fpn_finetune.py'

model = dict(
    backbone=dict(
        depth=50, init_cfg=dict(checkpoint='hf://timm/resnet50.tv_in1k@78f3ecfdb38e06d9b8397f662e7ab8fee96026fa')
    ),
    neck=dict(fpn=dict(in_channels=[256, 512, 1024, 2048], out_channels=256)),
    bbox_head=dict(in_channels=256, feat_channels=256, stacked_convs=4, norm_cfg=dict(num_groups=32)),
)

auto_defaults = dict(scale=(832, 640), max_epochs=42)
train_cfg = dict(val_interval=6)

train_pipeline = _base_.train_pipeline
train_pipeline[2].max_side = 1024
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
max_cpu_batch = 4

optim_wrapper = dict(optimizer=dict(lr=2e-3))
auto_scale_lr = dict(base_batch_size=8)
