# The COCO start with attention alone.
_base_ = '../dsanet-conf_coco-r50_fpn_finetune.py'

_base_.model.bbox_head.pop('alpha')
model = dict(bbox_head=dict(type='FastRetinaHead'))
