"""The DSANet detector."""

from typing import Any

import torch
from mmdet.models import SingleStageDetector
from mmdet.registry import MODELS
from mmdet.structures import OptSampleList, SampleList
from torch import Tensor

from dsanet_mmdet.layers.guidance import Proposals
from dsanet_mmdet.layers.padding import Extents
from dsanet_mmdet.models.towers import feed_towers


class Pyramid(tuple):
    """The features of each level, with the `extents` that a head with attention needs."""

    extents: Extents | None
    proposals: Proposals  # Only under `GuidedDSANet`


@MODELS.register_module()
class DSANet(SingleStageDetector):
    """A single-stage detector that gives each tower of a stock head its own features from a decoupled neck.

    It also tells attention and pyramid pooling each image's size, so that they leave the batch's padding out.
    The arguments are those of `SingleStageDetector`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.with_neck and getattr(self.neck, 'decoupled', False):
            feed_towers(self.bbox_head)

    def extract_feat(self, batch_inputs: Tensor, batch_data_samples: OptSampleList = None) -> tuple:
        """Return the pyramid of `batch_inputs` (B, 3, H, W). `batch_data_samples` give the image sizes."""
        extents = get_image_extents(batch_inputs, batch_data_samples)
        return self.build_pyramid(_call_with_extents(self.backbone, batch_inputs, extents), batch_inputs, extents)

    def build_pyramid(self, stages: tuple[Tensor, ...], batch_inputs: Tensor, extents: Extents | None) -> Pyramid:
        """Return the neck's outputs for the backbone's `stages`, with the `extents` attached."""
        features = Pyramid(_call_with_extents(self.neck, stages, extents) if self.with_neck else stages)
        features.extents = extents
        return features

    def loss(self, batch_inputs: Tensor, batch_data_samples: SampleList) -> dict:
        return self.bbox_head.loss(self.extract_feat(batch_inputs, batch_data_samples), batch_data_samples)

    def predict(self, batch_inputs: Tensor, batch_data_samples: SampleList, rescale: bool = True) -> SampleList:
        features = self.extract_feat(batch_inputs, batch_data_samples)
        detections = self.bbox_head.predict(features, batch_data_samples, rescale=rescale)
        return self.add_pred_to_datasample(batch_data_samples, detections)

    def _forward(self, batch_inputs: Tensor, batch_data_samples: OptSampleList = None) -> tuple:
        return self.bbox_head(self.extract_feat(batch_inputs, batch_data_samples))


def get_image_extents(batch_inputs: Tensor, batch_data_samples: OptSampleList) -> Extents | None:
    """Return the `pad_shape` of each of `batch_data_samples`, or None if all fill `batch_inputs` (B, 3, H, W)."""
    canvas = (batch_inputs.shape[-2], batch_inputs.shape[-1])
    sizes = [tuple(sample.get('pad_shape', canvas)[:2]) for sample in batch_data_samples or ()]
    if all(size == canvas for size in sizes):
        return None
    return Extents(torch.tensor(sizes), canvas)


def _call_with_extents(stage: Any, x: Any, extents: Extents | None) -> Any:
    return stage(x, extents) if getattr(stage, 'takes_extents', False) else stage(x)
