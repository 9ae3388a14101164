# Plain attention on P3–P7, which the authors could not fit in 32 GB.
_base_ = '../dsanet_r50_fpn_1x_coco.py'

model = dict(neck=dict(levels=[0, 1, 2, 3, 4]))
