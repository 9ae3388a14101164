_base_ = './_base_/cifar100.py'

model = dict(backbone=dict(type='SPAResNeXt29', variant='C'), head=dict(in_channels=1024))
