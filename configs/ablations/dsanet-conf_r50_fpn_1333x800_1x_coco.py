# At mmdet's usual size, to compare with its model zoo.
_base_ = '../dsanet-conf_r50_fpn_1x_coco.py'

image_scale = (1333, 800)
train_pipeline = _base_.train_pipeline
train_pipeline[2].scale = image_scale
test_pipeline = _base_.test_pipeline
test_pipeline[1].scale = image_scale
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader
