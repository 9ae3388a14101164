_base_ = './_base_/cifar100.py'

model = dict(backbone=dict(type='SPADenseNet', variant='C'), head=dict(in_channels=384))
