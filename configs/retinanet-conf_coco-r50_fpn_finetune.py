# For objects that COCO lacks. DETR's ResNet goes on learning, without its last stage, which costs more than it gives.
_base_ = './_base_/detr_resnet.py'

model = dict(
    backbone=dict(num_stages=3, strides=(1, 2, 2), dilations=(1, 1, 1), out_indices=(0, 1, 2), frozen_stages=2),
    neck=dict(fpn=dict(in_channels=[256, 512, 1024])),
)
auto_defaults = dict(max_epochs=13)
auto_defaults_on_gpu = dict(scale=(640, 480), max_epochs=40)
