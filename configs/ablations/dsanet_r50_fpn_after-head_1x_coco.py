# Table 3: attention between each tower and its predictor.
_base_ = '../retinanet_r50_fpn_1x_coco.py'

model = dict(type='DSANet', bbox_head=dict(type='TowerAttentionRetinaHead'))
