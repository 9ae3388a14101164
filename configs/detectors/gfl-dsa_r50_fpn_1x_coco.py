_base_ = ['mmdet::gfl/gfl_r50_fpn_1x_coco.py', '../_base_/plugin.py']

model = dict(
    type='DSANet',
    backbone=dict(init_cfg=dict(checkpoint='hf://timm/resnet50.tv_in1k@78f3ecfdb38e06d9b8397f662e7ab8fee96026fa')),
    neck=dict(_delete_=True, type='DSANeck', fpn=_base_.model.neck, decoupled=True),
)
train_dataloader = dict(batch_size='auto', num_workers=8)
max_cpu_batch = 2
