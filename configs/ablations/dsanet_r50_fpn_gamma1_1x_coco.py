# Table 4: γ is the constant 1.
_base_ = '../dsanet_r50_fpn_1x_coco.py'

model = dict(neck=dict(attention=dict(gamma=1, learn_gamma=False)))
