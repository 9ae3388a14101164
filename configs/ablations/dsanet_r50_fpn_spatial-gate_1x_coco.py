# Table 1, DSANet_a.
_base_ = '../dsanet_r50_fpn_1x_coco.py'

model = dict(neck=dict(levels=[0, 1, 2, 3, 4], attention=dict(type='DSASpatialGate')))
