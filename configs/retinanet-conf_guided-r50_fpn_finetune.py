# For objects like COCO's. All of DETR stays frozen, and our neck and head learn to improve on what it finds.
_base_ = './_base_/detr_resnet.py'

model = dict(
    type='GuidedDSANet',
    backbone=dict(frozen_stages=4),
    proposer=dict(
        type='DetrProposer',
        init_cfg=dict(
            type='Pretrained', checkpoint='hf://facebook/detr-resnet-50@1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b'
        ),
    ),
    neck=dict(fpn=dict(in_channels=[256, 512, 1024, 2048])),
    bbox_head=dict(type='GuidedRetinaHead', stacked_convs=2),
)

# DETR does far better on small images once they are enlarged.
auto_defaults = dict(scale=(512, 384), least_long_side=512, max_epochs=6)
auto_defaults_on_gpu = dict(scale=(672, 512), least_long_side=672, max_epochs=18)
