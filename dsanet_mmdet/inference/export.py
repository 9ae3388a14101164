"""`dsanet export`: an ONNX file that has been checked against PyTorch."""

import json
import logging
import re
import shutil
import warnings
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from mmdet.structures import DetDataSample
from PIL import Image

from dsanet_mmdet import __version__
from dsanet_mmdet.config.datasets import list_coco_files
from dsanet_mmdet.config.flags import Flags
from dsanet_mmdet.data.preprocessing import find_resize_step
from dsanet_mmdet.data.reader import Split, read_split
from dsanet_mmdet.data.sets import open_data
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.files import SIGNATURE, write_atomically
from dsanet_mmdet.inference.onnx_graph import OnnxDetector, refuse_unexportable
from dsanet_mmdet.inference.onnx_model import create_session, import_onnxruntime
from dsanet_mmdet.inference.quantizing import quantize
from dsanet_mmdet.inference.trained_model import TrainedModel
from dsanet_mmdet.models.candidates import allow_detections
from dsanet_mmdet.runs.run_directory import CONFIG, RunDirectory
from dsanet_mmdet.training.plan import load_stored_config

OUTPUTS = ('boxes', 'scores', 'labels', 'image_indices')
TRACED_SHAPE, CHECKED_SHAPES = (2, 410, 570), ((1, 237, 350), (3, 96, 61))
# Scores that differ in the last digits can swap ranks, and so change what NMS keeps.
MIN_AGREEMENT = 0.9


def export(checkpoint: str, config: str | None, path: Path, flags: Flags, int8: bool = False) -> None:
    """Write `checkpoint`, described by `config` if given, to the ONNX file `path`.

    `flags` set its sizes, and the data on which to calibrate it for `int8`.
    """
    import_onnxruntime()
    try:
        import onnx
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise UserError(f'Exporting needs {error.name}: pip install onnx onnxscript onnxruntime') from error
    trained = TrainedModel(checkpoint, flags.image_size, flags.tile, config)
    refuse_unexportable(trained.model)
    if flags.max_detections:
        allow_detections(trained.model.test_cfg, flags.max_detections, at_least=False)
    metadata, data = _build_metadata(trained), _open_splits(trained, flags) if int8 else None
    graph = _trace_model(trained.model)
    matched_count, detection_count = check_agreement(graph, trained.model)

    # The floor was an input so that the check could set it to 0. Now it becomes the config's.
    floor = np.array(trained.model.test_cfg.get('score_thr', 0), np.float32)
    graph.graph.initializer.append(onnx.numpy_helper.from_array(floor, graph.graph.input.pop().name))
    onnx.helper.set_model_props(graph, {key: json.dumps(value) for key, value in metadata.items()})
    with TemporaryDirectory() as scratch, write_atomically(path) as partial:
        onnx.save(graph, model := Path(scratch, 'float.onnx'))
        outcome = (
            f'On test images, {matched_count} of {detection_count} detections in onnxruntime match those of PyTorch.'
        )
        if data:
            model, before, after = quantize(model, *data)
            outcome = f'Its AP is {100 * after:.1f} in int8, and was {100 * before:.1f} in float.'
        create_session(str(model)).run(None, {'images': _make_test_images(CHECKED_SHAPES[0])})
        shutil.copyfile(model, partial)
    print(f'Wrote {path} from {trained.metadata.source}. {outcome}')


def _open_splits(trained: TrainedModel, flags: Flags) -> tuple[Split, Split]:
    """Return the training and validation splits that `flags` name, or else those of the run of `trained`."""
    paths = open_data(flags.data).splits
    if not paths and (directory := RunDirectory.from_source(trained.metadata.source)).find(CONFIG):
        cfg = load_stored_config(directory)
        paths = {loop: files[0] for loop in ('train', 'val') if (files := list_coco_files(cfg, loop))}
    if len(paths) < 2:
        raise UserError(
            '--int8 needs training images to calibrate on, and validation images to measure AP. Pass --data.'
        )
    return read_split(*paths['train']), read_split(*paths['val'])


@torch.no_grad()
def check_agreement(graph: Any, model: Any) -> tuple[int, int]:
    """Return how many detections of `graph` and `model` match, and of how many. Raise if too few do in any image.

    It compares at sizes other than the traced one, with no score floor so that there is something to compare.
    """
    session, cfg = create_session(graph.SerializeToString()), model.test_cfg
    floor, cfg['score_thr'] = cfg.get('score_thr', 0), 0
    counts = []
    try:
        for shape in CHECKED_SHAPES:
            images = _make_test_images(shape)
            *columns, indices = session.run(None, {'images': images, 'score_floor': np.zeros((), np.float32)})
            meta = dict(img_shape=shape[1:], ori_shape=shape[1:], scale_factor=(1, 1))
            inputs = list(torch.from_numpy(images).flip(-1).permute(0, 3, 1, 2))
            results = model.test_step(
                {'inputs': inputs, 'data_samples': [DetDataSample(metainfo=meta) for _ in inputs]}
            )
            for index, result in enumerate(results):
                counts.append(_count_matches(result.pred_instances.numpy(), *(x[indices == index] for x in columns)))
                if counts[-1][0] < MIN_AGREEMENT * counts[-1][1]:
                    raise UserError(
                        f'onnxruntime and PyTorch disagree at {shape[2]}x{shape[1]}: {counts[-1][0]} of '
                        f'{counts[-1][1]} detections match. Nothing was written.'
                    )
    finally:
        cfg['score_thr'] = floor
    return sum(matched for matched, _ in counts), sum(total for _, total in counts)


def _count_matches(expected: Any, boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> tuple[int, int]:
    same = (np.abs(expected.bboxes[:, None] - boxes).max(-1) < 0.1) & (expected.labels[:, None] == labels)
    same &= np.isclose(expected.scores[:, None], scores, rtol=1e-3)
    return int(same.any(1).sum()), max(len(expected), len(scores), 1)


def _trace_model(model: Any) -> Any:
    dims = {axis: torch.export.Dim.DYNAMIC for axis in range(3)}
    inputs = (torch.from_numpy(_make_test_images(TRACED_SHAPE)), torch.tensor(0.05))
    logging.getLogger('torch.onnx').setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter('ignore')
        try:
            program = torch.onnx.export(
                OnnxDetector(model).eval(),
                inputs,
                input_names=['images', 'score_floor'],
                output_names=OUTPUTS,
                dynamic_shapes=(dims, None),
                dynamo=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            parts = f'{type(model.backbone).__name__} and {type(model.neck).__name__}'
            raise UserError(f'PyTorch cannot export {parts}: {str(error.__cause__)[:300]}') from error
    graph = program.model_proto  # type: ignore[union-attr]
    for dim, name in zip(graph.graph.input[0].type.tensor_type.shape.dim, ('batch', 'height', 'width'), strict=False):
        dim.dim_param = name
    for output in graph.graph.output:
        output.type.tensor_type.shape.dim[0].dim_param = 'detections'
    # The tracer's metadata has a placeholder count of detections, and this machine's source paths.
    del graph.graph.value_info[:]
    for node in graph.graph.node:
        scopes = next((entry.value for entry in node.metadata_props if entry.key == 'pkg.torch.onnx.name_scopes'), '')
        node.name = '/'.join([*re.findall(r"'(\w+\.[\w.]+)'", scopes)[-1:], node.name])  # Named after its module
        del node.metadata_props[:]
    return graph


def _build_metadata(trained: TrainedModel) -> dict:
    steps = [step for step in trained.metadata.steps if not step['type'].startswith('Pack')]
    if len(steps) != 1 or not find_resize_step(steps):
        names = ', '.join(step['type'] for step in steps)
        raise UserError(f'The test pipeline ({names}) cannot be exported. It must be one Resize, with keep_ratio.')
    return {
        'classes': trained.record.classes,
        'category_ids': trained.record.category_ids,
        'score_threshold': trained.metadata.thresholds.overall,
        'class_thresholds': trained.metadata.thresholds.by_class,
        'longest_side': max(steps[0]['scale']),
        'shortest_side': min(steps[0]['scale']),
        'max_detections': trained.model.test_cfg.max_per_img,
        'held_out': trained.metadata.held_out,
        'zoom_range': steps[0].get('zoom_range'),
        **asdict(trained.metadata.preprocessing),
        'preprocessing': 'RGB, uint8, (batch, height, width, 3). Resize, keeping the ratio, to fit both sides, '
        'by a factor inside zoom_range if that is set: bilinear, without antialiasing. If pixel_range is set, first '
        'map that range of a 16-bit image to 0 to 256. If tile is set, cut larger images into tiles of that size. '
        'The model normalises and pads. Boxes are x1, y1, x2, y2 in the resized image.',
        'producer': f'{SIGNATURE} {__version__}',
    }


def _make_test_images(shape: tuple[int, ...]) -> np.ndarray:
    patches = np.random.default_rng(0).integers(0, 256, (shape[0], 12, 12, 3), np.uint8)
    return np.stack([np.asarray(Image.fromarray(patch).resize((shape[2], shape[1]))) for patch in patches])
