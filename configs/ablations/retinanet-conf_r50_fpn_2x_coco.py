# Table 7: twice the schedule, with the decays after epochs 16 and 22.
_base_ = '../retinanet-conf_r50_fpn_1x_coco.py'

train_cfg = dict(max_epochs=24)
param_scheduler = _base_.param_scheduler
param_scheduler[1].update(end=24, milestones=[16, 22])
