_base_ = './recipe.py'

model = dict(head=dict(num_classes=1000))
data_preprocessor = dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], to_rgb=True)

# Class directories, with images of any size. Full-sized ImageNet works, but is far slower to decode.
load_steps = [dict(type='mmdet.LoadCheckedImage'), dict(type='Resize', scale=(32, 32), interpolation='area')]
train_dataloader = dict(
    dataset=dict(
        type='ClassFolderDataset', data_root='data/imagenet32/train', pipeline=[*load_steps, *_base_.train_pipeline]
    )
)
val_dataloader = test_dataloader = dict(
    dataset=dict(
        type='ClassFolderDataset',
        data_root='data/imagenet32/val',
        pipeline=[*load_steps, dict(type='PackInputs')],
        test_mode=True,
    )
)

train_cfg = dict(by_epoch=True, max_epochs=100)
param_scheduler = dict(type='MultiStepLR', milestones=[30, 60, 90], gamma=0.1)
