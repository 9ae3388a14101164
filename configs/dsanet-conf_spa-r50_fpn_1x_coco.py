_base_ = './dsanet-conf_r50_fpn_1x_coco.py'

model = dict(backbone=dict(type='SPAResNet', variant='C'))
