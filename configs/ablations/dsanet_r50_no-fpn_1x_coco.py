# Table 5: 1×1 laterals and the two stride-2 levels, without the top-down path.
_base_ = './dsanet_r50_fpn_strided-p3-k1_1x_coco.py'

laterals = dict(type='ChannelMapper', in_channels=[512, 1024, 2048], kernel_size=1, act_cfg=None)
model = dict(
    backbone=dict(out_indices=(1, 2, 3)),
    neck=dict(fpn=dict(_delete_=True, out_channels=256, num_outs=5, **laterals)),
)
