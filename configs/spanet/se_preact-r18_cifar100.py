_base_ = './spa-c_preact-r18_cifar100.py'

model = dict(backbone=dict(variant='SE'))
