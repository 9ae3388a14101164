# The block of SPANet's journal version.
_base_ = '../dsanet-conf_spa-r50_fpn_1x_coco.py'

model = dict(backbone=dict(variant='journal'))
