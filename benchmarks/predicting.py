"""From image files to boxes: `dsanet predict` and the ONNX model, beside mmdet's `DetInferencer`."""

from pathlib import Path
from tempfile import mkdtemp

import torch

from benchmarks import end_to_end, inputs
from benchmarks.end_to_end import Job
from benchmarks.measuring import DEVICE, Measurement, measure
from dsanet_mmdet.data.images import read_pixels
from dsanet_mmdet.runs.checkpoint import build_checkpoint_entry, convert_to_primitives
from dsanet_mmdet.runs.record import ModelRecord
from dsanet_mmdet.runtime.process import tune_process


def write_checkpoint(job: Job) -> Path:
    """The benchmark's weights, with the record that a run would add."""
    cfg, classes = end_to_end.build_config(job), tuple(_build_metainfo()['classes'])
    settings = convert_to_primitives(cfg.model), convert_to_primitives(cfg.test_dataloader.dataset.pipeline)
    record = ModelRecord(classes, tuple(range(len(classes))), 'mmdet', *settings)
    checkpoint = {
        **torch.load(end_to_end.get_weights_path(job)),
        'meta': {'dsanet': build_checkpoint_entry(record, {})},
    }
    torch.save(checkpoint, path := job.scratch / 'trained.pth')
    return path


def write_onnx(checkpoint: Path, job: Job) -> tuple[Path, Path]:
    """In float, and with every part in int8. Random weights have no AP to keep."""
    from dsanet_mmdet import Detector
    from dsanet_mmdet.cli import main as dsanet
    from dsanet_mmdet.inference import quantizing

    dsanet(['export', str(checkpoint), '--out', str(model := job.scratch / 'model.onnx')])
    images = map(read_pixels, sorted((job.data / 'train2017').iterdir())[:4])
    write = quantizing.calibrate_quantizer(model, Detector(model, device='cpu'), images)
    return model, write([node for part in quantizing.group_nodes_by_part(model).values() for node in part])


def measure_inferencer(job: Job, photos: list[Path]) -> Measurement:
    from mmdet.apis import DetInferencer

    tune_process()
    inferencer = DetInferencer(
        end_to_end.build_config(job), str(end_to_end.get_weights_path(job)), DEVICE, show_progress=False
    )
    end_to_end.tune_model(inferencer.model, job)
    inferencer.visualizer.dataset_meta = inferencer.model.dataset_meta = _build_metainfo()
    paths, out = list(map(str, photos)), mkdtemp(dir=job.scratch)
    return measure(lambda: inferencer(paths, out_dir=out, no_save_vis=True, no_save_pred=False, pred_score_thr=0.1), 2)


def measure_predict(model: Path, precision: str, photos: list[Path]) -> Measurement:
    from dsanet_mmdet import Detector
    from dsanet_mmdet.inference.predict import predict

    tune_process()
    detector = Detector(model, score_thr=0.1, precision=precision, max_detections=100)  # The peer's limit
    out = Path(mkdtemp(dir=model.parent))
    return measure(lambda: predict(detector, photos, out, False), 2)


def _build_metainfo() -> dict:
    return {'classes': [category['name'] for category in inputs.list_coco_categories()], 'palette': 'coco'}
