# Table 5: attention on P3 too, at half its resolution.
_base_ = '../dsanet_r50_fpn_1x_coco.py'

model = dict(neck=dict(levels=[0, 1, 2, 3, 4], attention=[dict(stride=2, kernel_size=3), {}, {}, {}, {}]))
