_base_ = './_base_/cifar100.py'

model = dict(backbone=dict(type='SPAVGG16', variant='A'), head=dict(in_channels=512))
