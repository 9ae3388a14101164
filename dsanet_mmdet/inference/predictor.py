"""What `Detector` needs of a model, whether that is a checkpoint or an ONNX file."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from dsanet_mmdet.data.preprocessing import PreprocessingConfig
from dsanet_mmdet.data.tiling import Boxes
from dsanet_mmdet.evaluation.operating_point import Thresholds


class ModelMetadata(NamedTuple):
    """The stored facts of a model, after --image-size and --tile have been applied."""

    source: str  # The path or address of its file
    classes: list[str]
    category_ids: list[Any]
    thresholds: Thresholds
    held_out: Sequence[str]  # Checksums of the sets of which it saw only the training part
    steps: list[dict]  # The test pipeline, without its loading steps
    preprocessing: PreprocessingConfig


class Predictor(Protocol):
    metadata: ModelMetadata
    device: str
    max_detections: int  # For each image

    def preprocess(self, bgr: np.ndarray, zoom: float | None = None) -> dict:
        """Return the sample for an 8-bit image (H, W, 3). `zoom` overrules the pipeline's resize factor."""

    def get_batch_key(self, sample: dict) -> tuple:
        """Return a key that is equal for the samples that may share a batch."""

    def detect(self, batch: Sequence[dict]) -> list[Boxes]:
        """Return the detections of each sample, in the pixels of its image."""
