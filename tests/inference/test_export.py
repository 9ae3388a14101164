import json
import shutil

import numpy as np
import pytest
import torch

from dsanet_mmdet.errors import UserError
from dsanet_mmdet.inference import export
from dsanet_mmdet.inference.onnx_graph import refuse_unexportable
from dsanet_mmdet.runs.config_files import load_config
from tests.helpers import activate_parts, build, read_doc_snippet, run_python, shrink_model

onnxruntime = pytest.importorskip('onnxruntime')


def test_the_exported_model_runs_as_the_docs_show(exported, detector, photos, tmp_path):
    shutil.copy(exported, tmp_path)
    code = read_doc_snippet('docs/deploying.md', 'onnxruntime').replace('photo.jpg', str(photos[0]))
    outcome = run_python(
        f'import os; os.chdir({str(tmp_path)!r})\n{code}\nimport sys; assert "torch" not in sys.modules'
    )
    lines, expected = outcome.assert_success().output.splitlines(), detector(photos[0])
    assert [line.split()[0] for line in lines] == expected.names != []
    np.testing.assert_allclose([json.loads(line.split(maxsplit=2)[2]) for line in lines], expected.boxes, atol=0.1)
    assert b'site-packages' not in (tmp_path / 'model.onnx').read_bytes()

    session = onnxruntime.InferenceSession(tmp_path / 'model.onnx')
    assert json.loads(session.get_modelmeta().custom_metadata_map['category_ids']) == [1, 2, 3]


def mixed_model(name, options):
    """Two levels and one gate of each kind, which keeps the tracing short."""
    cfg = shrink_model(load_config(name, options).model)
    cfg.backbone.update(num_stages=3, strides=(1, 2, 2), dilations=(1, 1, 1), out_indices=(0, 1, 2))
    cfg.neck.get('fpn', cfg.neck).update(in_channels=[8, 16, 32], num_outs=2)
    cfg.bbox_head.update(stacked_convs=1, num_classes=2)
    cfg.bbox_head.anchor_generator.strides = [8, 16]
    return activate_parts(build(cfg)).eval()


def test_every_gate_and_kind_of_attention_exports_and_the_check_can_fail():
    from dsanet_mmdet.layers.gates import GATES
    from dsanet_mmdet.models.attention import build_attention

    options = {'model.neck.decoupled': False, 'model.neck.levels': [0, 1], 'model.bbox_head.score_thr_on': 'fused'}
    model = mixed_model(
        'dsanet-conf_spa-r50_fpn_1x_coco', {**options, 'model.neck.attention': dict(stride=2, kernel_size=3)}
    )
    model.neck.attention['1'] = build_attention(dict(type='DSASpatialGate'), 32, ['shared'])
    blocks = [*model.backbone.layer1, *model.backbone.layer2, *model.backbone.layer3]
    for block, variant in zip(blocks, ['A', 'SE', 'B', 'journal', 'C', 'SE+'], strict=True):
        block.gate = activate_parts(GATES[variant](block.conv1.in_channels, block.conv2.out_channels)).eval()
    graph = export._trace_model(model)
    export.check_agreement(graph, model)
    inputs = {'images': np.zeros((2, 1, 1, 3), np.uint8), 'score_floor': np.ones((), np.float32)}
    nothing = onnxruntime.InferenceSession(graph.SerializeToString()).run(None, inputs)
    assert [output.shape for output in nothing] == [(0, 4), (0,), (0,), (0,)]
    with torch.no_grad():
        model.bbox_head.retina_conf.bias += 0.1
    with pytest.raises(UserError, match='disagree'):
        export.check_agreement(graph, model)


@pytest.mark.parametrize(
    ('name', 'options', 'named'),
    [
        ('fcos-dsa_r50_fpn_1x_coco', {}, 'FCOSHead'),
        ('faster-rcnn-dsa_spa-r50_fpn_1x_coco', {}, 'FasterRCNN'),
        ('dsanet_r50_fpn_1x_coco', {'model.test_cfg.nms.type': 'soft_nms'}, 'soft_nms'),
    ],
)
def test_what_cannot_be_exported_is_named(name, options, named):
    with pytest.raises(UserError, match=named):
        refuse_unexportable(build(shrink_model(load_config(name, options).model)))
