_base_ = './spa-c_preact-r101_cifar100.py'

model = dict(backbone=dict(variant='B'))
