_base_ = './dsanet_r50_fpn_1x_coco.py'

model = dict(bbox_head=dict(type='ConfRetinaHead', alpha=0.5))
