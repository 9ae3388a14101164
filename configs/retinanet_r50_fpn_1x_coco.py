# The DSANet paper's baseline and recipe: mmdet's RetinaNet, at 1000×600.
_base_ = ['mmdet::retinanet/retinanet_r50_fpn_1x_coco.py', './_base_/plugin.py']

model = dict(
    data_preprocessor=dict(non_blocking=True),
    backbone=dict(init_cfg=dict(checkpoint='hf://timm/resnet50.tv_in1k@78f3ecfdb38e06d9b8397f662e7ab8fee96026fa')),
    bbox_head=dict(type='FastRetinaHead'),
)

image_scale = (1000, 600)
train_pipeline = _base_.train_pipeline
train_pipeline[2].scale = image_scale
test_pipeline = _base_.test_pipeline
test_pipeline[1].scale = image_scale

train_dataloader = dict(
    batch_size='auto',  # Each device's share of auto_scale_lr.base_batch_size, which is 16
    num_workers=8,  # DSARunner starts fewer where there are fewer cores.
    dataset=dict(type='CheckedCocoDataset', pipeline=train_pipeline),
)
max_cpu_batch = 2  # Larger batches go through in parts, as they would on 8 devices.
val_dataloader = dict(dataset=dict(type='CheckedCocoDataset', pipeline=test_pipeline))
test_dataloader = val_dataloader
val_evaluator = dict(type='CheckedCocoMetric')
test_evaluator = val_evaluator
