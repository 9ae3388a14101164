# The COCO start with all three parts.
_base_ = '../dsanet-conf_coco-r50_fpn_finetune.py'

model = dict(backbone=dict(type='SPAResNet'))
