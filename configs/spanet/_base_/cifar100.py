_base_ = './recipe.py'

model = dict(head=dict(num_classes=100))
data_preprocessor = dict(mean=[129.304, 124.070, 112.434], std=[68.170, 65.392, 70.418], to_rgb=False)

# mmpretrain downloads the data set.
train_dataloader = dict(
    dataset=dict(type='CIFAR100', data_root='data/cifar100', split='train', pipeline=_base_.train_pipeline)
)
val_dataloader = test_dataloader = dict(
    dataset=dict(type='CIFAR100', data_root='data/cifar100', split='test', pipeline=[dict(type='PackInputs')])
)

train_cfg = dict(by_epoch=True, max_epochs=300)
param_scheduler = dict(type='MultiStepLR', milestones=[70, 140, 210, 280], gamma=0.1)
