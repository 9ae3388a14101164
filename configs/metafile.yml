# The figures are the DSANet paper's. It states DSANet-Conf's two, and the others follow from the differences that it
# states. These configs have not been trained on full COCO here, so there are no weights.
Collections:
  - Name: DSANet
    Metadata:
      Training Data: COCO
      Architecture: [ResNet, FPN, Decoupled Self-Attention, Object Confidence, Focal Loss]
    Paper:
      URL: https://arxiv.org/abs/2012.07630
      Title: Decoupled Self Attention for Accurate One Stage Object Detection
    README: docs/reproducing.md

Models:
  - Name: retinanet_r50_fpn_1x_coco
    In Collection: DSANet
    Config: configs/retinanet_r50_fpn_1x_coco.py
    Results: [{Task: Object Detection, Dataset: COCO, Metrics: {box AP in the paper: 35.3}}]
  - Name: retinanet_r101_fpn_1x_coco
    In Collection: DSANet
    Config: configs/retinanet_r101_fpn_1x_coco.py
    Results: [{Task: Object Detection, Dataset: COCO, Metrics: {box AP in the paper: 37.0}}]
  - Name: dsanet_r50_fpn_1x_coco
    In Collection: DSANet
    Config: configs/dsanet_r50_fpn_1x_coco.py
    Results: [{Task: Object Detection, Dataset: COCO, Metrics: {box AP in the paper: 35.7}}]
  - Name: dsanet_r101_fpn_1x_coco
    In Collection: DSANet
    Config: configs/dsanet_r101_fpn_1x_coco.py
    Results: [{Task: Object Detection, Dataset: COCO, Metrics: {box AP in the paper: 37.5}}]
  - Name: retinanet-conf_r50_fpn_1x_coco
    In Collection: DSANet
    Config: configs/retinanet-conf_r50_fpn_1x_coco.py
    Results: [{Task: Object Detection, Dataset: COCO, Metrics: {box AP in the paper: 36.0}}]
  - Name: retinanet-conf_r101_fpn_1x_coco
    In Collection: DSANet
    Config: configs/retinanet-conf_r101_fpn_1x_coco.py
    Results: [{Task: Object Detection, Dataset: COCO, Metrics: {box AP in the paper: 38.0}}]
  - Name: dsanet-conf_r50_fpn_1x_coco
    In Collection: DSANet
    Config: configs/dsanet-conf_r50_fpn_1x_coco.py
    Results: [{Task: Object Detection, Dataset: COCO, Metrics: {box AP in the paper: 36.3}}]
  - Name: dsanet-conf_r101_fpn_1x_coco
    In Collection: DSANet
    Config: configs/dsanet-conf_r101_fpn_1x_coco.py
    Results: [{Task: Object Detection, Dataset: COCO, Metrics: {box AP in the paper: 38.4}}]
  - Name: dsanet_r50_fpn_shared_1x_coco
    In Collection: DSANet
    Config: configs/ablations/dsanet_r50_fpn_shared_1x_coco.py
    Results: [{Task: Object Detection, Dataset: COCO, Metrics: {box AP in the paper: 35.6}}]
  - Name: dsanet_r50_fpn_after-head_1x_coco
    In Collection: DSANet
    Config: configs/ablations/dsanet_r50_fpn_after-head_1x_coco.py
    Results: [{Task: Object Detection, Dataset: COCO, Metrics: {box AP in the paper: 35.5}}]
  - Name: dsanet_r50_fpn_gamma1_1x_coco
    In Collection: DSANet
    Config: configs/ablations/dsanet_r50_fpn_gamma1_1x_coco.py
    Results: [{Task: Object Detection, Dataset: COCO, Metrics: {box AP in the paper: 35.5}}]
  - Name: dsanet-conf_r50_fpn_class-nms_1x_coco
    In Collection: DSANet
    Config: configs/ablations/dsanet-conf_r50_fpn_class-nms_1x_coco.py
    Results: [{Task: Object Detection, Dataset: COCO, Metrics: {box AP in the paper: 35.9}}]
  - Name: dsanet-conf_r101_fpn_class-nms_1x_coco
    In Collection: DSANet
    Config: configs/ablations/dsanet-conf_r101_fpn_class-nms_1x_coco.py
    Results: [{Task: Object Detection, Dataset: COCO, Metrics: {box AP in the paper: 37.9}}]
