# The COCO start with the paper's attention, for those who want to see where it looks. It added no AP.
_base_ = './retinanet-conf_coco-r50_fpn_finetune.py'

model = dict(neck=dict(levels=[1, 2, 3, 4]))
