# FCOS on torchvision's ResNet, as in our other configs.
_base_ = './fcos-dsa_r50-caffe_fpn_1x_coco.py'

model = dict(
    data_preprocessor=dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], bgr_to_rgb=True),
    backbone=dict(
        style='pytorch',
        norm_cfg=dict(requires_grad=True),
        init_cfg=dict(checkpoint='hf://timm/resnet50.tv_in1k@78f3ecfdb38e06d9b8397f662e7ab8fee96026fa'),
    ),
)
