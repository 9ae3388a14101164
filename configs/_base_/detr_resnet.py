# What the two configs share that start from DETR, which has been trained on COCO train2017.
_base_ = '../dsanet-conf_r18_fpn_finetune.py'

model = dict(
    backbone=dict(
        depth=50,
        norm_eval=True,
        norm_cfg=dict(requires_grad=False),
        init_cfg=dict(
            checkpoint='hf://facebook/detr-resnet-50@1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b',
            prefix='model.backbone.conv_encoder.model.',
        ),
    ),
    neck=dict(levels=[]),  # Neither attention nor gates paid for their time: see docs/results.md.
    bbox_head=dict(alpha=0.7, loss_cls=dict(loss_weight=2.0)),
    test_cfg=dict(nms=dict(iou_threshold=0.6)),
)
train_cfg = dict(val_interval=5)
default_hooks = dict(checkpoint=dict(max_keep_ckpts=2))
