"""What importing the package does, and does not do. Each test starts a new interpreter."""

import pytest
import torch

from tests.helpers import ROOT, run_python

# Without us, a bare placeholder lets stock mmdet be imported. Nothing here calls a compiled op.
STOCK_RUN = """
import os, sys, types
if sys.argv[2] == 'ours':
    import dsanet_mmdet
else:
    sys.modules['mmcv._ext'] = type('Placeholder', (types.ModuleType,), {
        '__getattr__': lambda self, name: object.__getattribute__(self, name) if name[0] == '_' else None})('mmcv._ext')
    sys.modules['mmpretrain'] = None
import mmdet, torch
from mmdet import registry
from mmdet.testing import demo_mm_inputs
from mmengine import Config, init_default_scope
init_default_scope('mmdet')
cfg = Config.fromfile(mmdet.__path__[0] + '/.mim/configs/retinanet/retinanet_r18_fpn_1x_coco.py').model
torch.manual_seed(0)
model = registry.MODELS.build(cfg)
losses = model(**model.data_preprocessor(demo_mm_inputs(1, [[3, 64, 64]]), True), mode='loss')
model.parse_losses(losses)[0].backward()
names = {}
for kind in ('MODELS', 'DATASETS', 'METRICS', 'TRANSFORMS', 'HOOKS', 'RUNNERS', 'TASK_UTILS'):
    getattr(registry, kind).get('Nothing')
    names.update({f'{kind}.{key}': value.__module__ for key, value in getattr(registry, kind).module_dict.items()})
settings = [torch.get_num_threads(), torch.get_float32_matmul_precision(), torch.backends.cudnn.benchmark,
    torch.backends.cudnn.allow_tf32, any('HistoryBuffer' in str(x) for x in torch.serialization.get_safe_globals()),
    sorted(name for name in os.environ if name.startswith(('TORCH_', 'PYTORCH', 'ONEDNN', 'MALLOC', 'LRU')))]
torch.save(dict(losses=losses, gradient=model.backbone.layer2[0].conv1.weight.grad, names=names, settings=settings),
    sys.argv[1])
"""


def test_a_stock_model_is_the_same_with_and_without_us(tmp_path):
    for side in ('stock', 'ours'):
        run_python(STOCK_RUN, tmp_path / side, side).assert_success()
    stock, ours = (torch.load(tmp_path / side) for side in ('stock', 'ours'))
    for name in ('losses', 'gradient'):
        torch.testing.assert_close(ours[name], stock[name], rtol=0, atol=0)
    assert ours['settings'] == stock['settings']
    assert ours['names'].items() >= stock['names'].items()
    assert {'MODELS.DSANet', 'DATASETS.CheckedCocoDataset', 'METRICS.CheckedCocoMetric'} <= ours['names'].keys()


def test_types_are_found_when_we_are_imported_late():
    code = """
from mmdet.registry import TRANSFORMS
TRANSFORMS._imported = True  # As after a lookup
import dsanet_mmdet
assert TRANSFORMS.get('LoadCheckedImage')
"""
    run_python(code).assert_success()


def test_help_imports_nothing_heavy():
    code = "import sys, dsanet_mmdet.cli; assert not {'torch', 'numpy', 'mmengine'} & set(sys.modules)"
    run_python(code).assert_success()


def mock_installed(directory, name, version):
    (directory / f'{name}-{version}.dist-info').mkdir()
    (directory / f'{name}-{version}.dist-info/METADATA').write_text(
        f'Metadata-Version: 2.1\nName: {name}\nVersion: {version}'
    )
    return f'{directory}:{ROOT}'


@pytest.mark.parametrize(('version', 'multimodal'), [('5.1.0', False), ('4.40.0', True)])
def test_multimodal_models_are_skipped_only_under_transformers_5(tmp_path, version, multimodal):
    code = f"""
import dsanet_mmdet
from mmpretrain.utils import dependency
assert dependency.WITH_MULTIMODAL is {multimodal}
"""
    run_python(code, PYTHONPATH=mock_installed(tmp_path, 'transformers', version)).assert_success()


def test_doctor_names_the_cure_for_a_shared_mmcv_directory_and_a_broken_import(tmp_path):
    (tmp_path / 'torch.py').write_text("raise ImportError('libGL.so.1: cannot open shared object file')")
    path = mock_installed(tmp_path, 'mmcv', '2.2.0')
    outcome = run_python("import sys, dsanet_mmdet.cli as cli; sys.exit(cli.main(['doctor']))", PYTHONPATH=path)
    outcome.assert_failure(
        'mmcv and mmcv-lite share the directory mmcv/', 'pip uninstall mmcv mmcv-lite', 'opencv-python-headless'
    )
