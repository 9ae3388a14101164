import shutil

import numpy as np
import pytest

from dsanet_mmdet import Detector
from dsanet_mmdet.errors import UserError
from tests.helpers import read_metrics, run_dsanet, run_python

onnx = pytest.importorskip('onnx')


def measure_ap(model, demo_run, directory, *flags):
    run_dsanet('test', model, '--data', demo_run / 'scenes', '--work-dir', directory, *flags).assert_success()
    return read_metrics(directory)['coco/bbox_mAP']


def test_an_onnx_file_serves_wherever_its_checkpoint_does(exported, checkpoint, demo_run, detector, photos, tmp_path):
    for actual, expected in zip(Detector(exported)(photos), detector(photos), strict=True):
        assert actual.names == expected.names
        np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.1)
    run_dsanet('predict', exported, photos[0], '--out', tmp_path / 'out').assert_success(
        f'{len(detector(photos[0]))} detections'
    )
    expected = measure_ap(checkpoint, demo_run, tmp_path / 'torch', '--batch-size', 1, '--precision', 'fp32')
    assert measure_ap(exported, demo_run, tmp_path / 'onnx') == pytest.approx(expected, abs=1e-3)


def test_int8_keeps_the_ap(exported, checkpoint, demo_run, tmp_path):
    run_dsanet('export', checkpoint, '--int8', '--out', model := tmp_path / 'int8.onnx').assert_success(
        'In float, AP is'
    )
    assert any(node.op_type == 'QuantizeLinear' for node in onnx.load(model).graph.node)
    assert measure_ap(model, demo_run, tmp_path / 'int8') >= measure_ap(exported, demo_run, tmp_path / 'float') - 0.005


def test_another_file_is_refused(photos, tmp_path):
    with pytest.raises(UserError, match='not written by'):
        Detector(shutil.copy(photos[0], tmp_path / 'model.onnx'))


def test_telemetry_is_off_before_onnxruntime_is_imported():
    run_python("""
import os, sys
del os.environ['ORT_DISABLE_TELEMETRY']
seen = []
sys.addaudithook(lambda event, args: event == 'import' and args[0] == 'onnxruntime' and seen.append(dict(os.environ)))
from dsanet_mmdet.inference import export, onnx_model, quantizing
onnx_model.import_onnxruntime()
assert seen[0]['ORT_DISABLE_TELEMETRY'] == '1'
""").assert_success()
