# Shared attention on P4–P6, and gates in the backbone.
_base_ = ['mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py', '../_base_/plugin.py']

model = dict(
    backbone=dict(
        type='SPAResNet',
        variant='C',
        init_cfg=dict(checkpoint='hf://timm/resnet50.tv_in1k@78f3ecfdb38e06d9b8397f662e7ab8fee96026fa'),
    ),
    neck=dict(_delete_=True, type='DSANeck', fpn=_base_.model.neck, decoupled=False, levels=[2, 3, 4]),
)
train_dataloader = dict(batch_size='auto', num_workers=8)
max_cpu_batch = 2
