# The peer of `dsanet train --data`: stock ATSS, which is given our start, optimizer, sizes and fast path.
_base_ = '../retinanet-conf_coco-r50_fpn_finetune.py'

ours = _base_.model
model = dict(
    type='ATSS',
    neck=dict(_delete_=True, **ours.neck.fpn),
    bbox_head=dict(
        _delete_=True,
        type='ATSSHead',
        **{name: ours.bbox_head[name] for name in ('num_classes', 'in_channels', 'feat_channels', 'stacked_convs')},
        **{
            name: ours.bbox_head[name]
            for name in ('norm_cfg', 'anchor_generator', 'bbox_coder', 'loss_cls', 'loss_bbox')
        },
    ),
    train_cfg=dict(assigner=dict(type='ATSSAssigner', topk=9)),
)
del ours
optim_wrapper = dict(paramwise_cfg=dict(custom_keys={'bbox_head.atss_': dict(muon=False, decay_mult=0)}))
