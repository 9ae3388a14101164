_base_ = './_base_/imagenet32.py'

model = dict(backbone=dict(type='SPAMobileNetV2', variant='C'), head=dict(in_channels=1280))
