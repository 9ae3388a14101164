_base_ = './_base_/imagenet32.py'

model = dict(backbone=dict(type='SPAPreActResNet', depth=18, variant='C'), head=dict(in_channels=512))
