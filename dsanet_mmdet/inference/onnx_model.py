"""Runs an ONNX file of ours."""

import json
import os
from collections.abc import Sequence
from dataclasses import fields
from types import ModuleType
from typing import Any

import numpy as np

from dsanet_mmdet.data.preprocessing import PreprocessingConfig, Size, Tile
from dsanet_mmdet.data.tiling import Boxes
from dsanet_mmdet.data.transforms import ResizeAnyShape
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.evaluation.operating_point import Thresholds
from dsanet_mmdet.inference.predictor import ModelMetadata

# Best first. TensorRT and Core ML would compile again for each size of image.
PROVIDERS = ('CUDA', 'MIGraphX', 'ROCM', 'Dml', 'OpenVINO', 'CPU')


def is_onnx(model: str | os.PathLike) -> bool:
    """Return whether the path `model` names an ONNX file."""
    return os.fspath(model).lower().endswith('.onnx')


def import_onnxruntime() -> ModuleType:
    """Return the optional `onnxruntime` module, with its telemetry disabled."""
    os.environ.setdefault('ORT_DISABLE_TELEMETRY', '1')  # It reports to its maker by default, from its import on.
    try:
        import onnxruntime
    except ImportError as error:
        raise UserError('ONNX models need onnxruntime: pip install onnxruntime (or onnxruntime-gpu)') from error
    onnxruntime.disable_telemetry_events()
    return onnxruntime


def create_session(model: str | bytes, device: str | None = 'cpu') -> Any:
    """Return a session for the ONNX file or bytes `model`. Unless `device` is 'cpu', it uses the best provider."""
    runtime = import_onnxruntime()
    names = [f'{name}ExecutionProvider' for name in (('CPU',) if device == 'cpu' else PROVIDERS)]
    options, installed = runtime.SessionOptions(), runtime.get_available_providers()
    options.intra_op_num_threads = int(os.environ.get('OMP_NUM_THREADS', '0'))
    options.add_session_config_entry('session.force_spinning_stop', '1')  # Images are decoded between runs.
    return runtime.InferenceSession(model, options, providers=[name for name in names if name in installed])


class OnnxModel:
    """A `Predictor` that is described by the file's documented metadata."""

    def __init__(self, source: str, image_size: Size | None, tile: Tile | None, device: str | None) -> None:
        if not os.path.isfile(source):
            raise UserError(f'The model {source} does not exist.')
        import_onnxruntime()
        try:
            self.session = create_session(source, device)
            meta = {
                key: json.loads(text)
                for key, text in self.session.get_modelmeta().custom_metadata_map.items()
                if not key.startswith('onnx.')
            }
            step: dict = dict(type='Resize', scale=(meta['longest_side'], meta['shortest_side']), keep_ratio=True)
        except Exception as error:  # onnxruntime's errors share no other base.
            raise UserError(f'{source} is damaged, or was not written by `dsanet export` ({error}).') from error
        steps = [step | ({'zoom_range': meta['zoom_range']} if meta.get('zoom_range') else {})]
        stored = PreprocessingConfig(**{field.name: meta.get(field.name) for field in fields(PreprocessingConfig)})
        preprocessing, classes, threshold = (
            stored.apply_overrides(steps, image_size, tile),
            meta['classes'],
            meta['score_threshold'],
        )
        thresholds = Thresholds(threshold, tuple(meta.get('class_thresholds') or [threshold] * len(classes)))
        self.metadata = ModelMetadata(
            source, classes, meta['category_ids'], thresholds, meta.get('held_out', ()), steps, preprocessing
        )
        self.max_detections: int = meta.get('max_detections', 100)
        self.device = 'cpu' if self.session.get_providers()[0].startswith('CPU') else 'gpu'
        self._resize = ResizeAnyShape(**{key: value for key, value in steps[0].items() if key != 'type'})

    def preprocess(self, bgr: np.ndarray, zoom: float | None = None) -> dict:
        resized = self._resize(dict(img=bgr, zoom=zoom))
        return {'inputs': np.ascontiguousarray(resized['img'][..., ::-1]), 'zoom': resized['scale_factor']}

    def get_batch_key(self, sample: dict) -> tuple:
        return sample['inputs'].shape

    def detect(self, batch: Sequence[dict]) -> list[Boxes]:
        boxes, scores, labels, images = self.session.run(None, {'images': np.stack([one['inputs'] for one in batch])})
        rows = (images == index for index in range(len(batch)))
        zooms = (np.tile(sample['zoom'], 2).astype(np.float32) for sample in batch)
        return [Boxes(boxes[mask] / zoom, scores[mask], labels[mask]) for mask, zoom in zip(rows, zooms, strict=True)]
