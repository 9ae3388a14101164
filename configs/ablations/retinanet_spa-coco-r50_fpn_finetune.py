# The COCO start with the gates alone.
_base_ = './retinanet_coco-r50_fpn_finetune.py'

model = dict(backbone=dict(type='SPAResNet'))
