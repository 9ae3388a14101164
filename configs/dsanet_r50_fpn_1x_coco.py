_base_ = './retinanet_r50_fpn_1x_coco.py'

model = dict(
    type='DSANet',
    neck=dict(_delete_=True, type='DSANeck', fpn=_base_.model.neck, decoupled=True),
)
