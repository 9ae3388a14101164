# Table 2: one module on each level feeds both towers.
_base_ = '../dsanet_r50_fpn_1x_coco.py'

model = dict(neck=dict(decoupled=False))
