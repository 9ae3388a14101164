# The COCO start with none of the three parts.
_base_ = './dsanet_coco-r50_fpn_finetune.py'

model = dict(neck=dict(levels=[]))
