# Table 6: the confidence is trained, but NMS ranks by the class score alone.
_base_ = '../dsanet-conf_r101_fpn_1x_coco.py'

model = dict(bbox_head=dict(alpha=0))
