import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

import dsanet_mmdet  # noqa: F401
from dsanet_mmdet.runs.config_files import find_config

ROOT = Path(__file__).parent.parent
# Each command gets a process of its own, forked from one that has done the slow imports.
COMMANDS = multiprocessing.get_context('forkserver')
COMMANDS.set_forkserver_preload(['tests.preload'])
GC_THRESHOLD = 100_000  # At the default, the collector takes a fifth of the time to import torch and mmdet.


class Outcome(NamedTuple):
    status: int
    output: str

    def assert_success(self, *expected):
        assert self.status == 0, self.output
        return self._shows(expected)

    def assert_failure(self, *expected):
        assert self.status != 0, self.output
        assert 'Traceback' not in self.output, self.output
        return self._shows(expected)

    def _shows(self, expected):
        for text in expected:
            assert text in self.output, f'{text!r} is not in:\n{self.output}'
        return self


def _run_command(argv, log, directory):
    from dsanet_mmdet.cli import main

    for category in (DeprecationWarning, FutureWarning):  # As pyproject.toml sets for the tests' own process
        warnings.filterwarnings('error', category=category, module='dsanet_mmdet')
    os.setsid()
    os.chdir(directory)
    sys.path.append(str(directory))  # As PYTHONPATH would, for a test's plugin
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.exit(main(argv))


def start_dsanet(log, *argv, cwd=None):
    process = COMMANDS.Process(target=_run_command, args=(list(map(str, argv)), log, cwd or Path(log).parent))
    process.start()
    return process


def run_dsanet(*argv, cwd=None):
    with tempfile.TemporaryDirectory() as directory:
        process = start_dsanet(Path(directory, 'log'), *argv, cwd=cwd)
        process.join(300)
        process.kill()
        return Outcome(process.exitcode, Path(directory, 'log').read_text())


def run(*command, cwd=None, **env):
    env = {**os.environ, 'PYTHON': sys.executable, **env}
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=env, cwd=cwd)
    return Outcome(done.returncode, done.stdout.decode())


def run_dsanet_in_new_interpreter(*argv, cwd=None):
    """Slower than `dsanet`, whose process has imported most of the package before the command starts."""
    return run(sys.executable, '-m', 'dsanet_mmdet', *argv, cwd=cwd)


def run_python(code, *args, **env):
    """Runs code in a new interpreter."""
    return run(sys.executable, '-c', code, *args, **env)


def write_tiny_config(path, extra=''):
    """The demo's model, smaller still."""
    path.write_text(f"""
_base_ = {str(find_config('dsanet-conf_spa-r18_fpn_demo'))!r}
model = dict(
    backbone=dict(base_channels=8),
    neck=dict(fpn=dict(in_channels=[8, 16, 32, 64], out_channels=16)),
    bbox_head=dict(in_channels=16, feat_channels=16, stacked_convs=1, norm_cfg=dict(num_groups=2)),
    test_cfg=dict(score_thr=0.005),
)
train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
train_pipeline[2].scale = test_pipeline[1].scale = (64, 64)
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_dataloader = test_dataloader = dict(batch_size=1, dataset=dict(pipeline=test_pipeline))
train_cfg = dict(max_epochs=3, val_interval=1)
auto_scale_lr = dict(base_batch_size=4)
default_hooks = dict(checkpoint=dict(max_keep_ckpts=-1), logger=dict(interval=1))
log_processor = dict(window_size=1)
precision = 'fp32'
{extra}
""")
    return path


def write_hook_config(path, code):
    """The tiny config, with a hook whose methods are `code`, indented by four spaces."""
    name = f'{path.stem}_hook'
    path.with_name(f'{name}.py').write_text(
        'import os, signal, time, torch\nfrom mmengine.hooks import Hook\nfrom mmengine.registry import HOOKS\n'
        f'@HOOKS.register_module()\nclass Extra(Hook):\n{code}'
    )
    return write_tiny_config(
        path,
        f"import sys\nsys.path.insert(0, {str(path.parent)!r})\ncustom_hooks = [dict(type='Extra')]\n"
        f"custom_imports = dict(imports=['dsanet_mmdet', {name!r}])",
    )


def read_scalars(directory, name):
    lines = [
        line for path in sorted(directory.glob('*/vis_data/scalars.json')) for line in path.read_text().splitlines()
    ]
    return [record[name] for record in map(json.loads, lines) if name in record]


def read_metrics(directory):
    return json.loads((directory / 'metrics.json').read_text())


def read_weights(path):
    return torch.load(path, weights_only=True)['state_dict']


def load_stock_config(name='retinanet/retinanet_r50_fpn_1x_coco.py'):
    import mmdet
    from mmengine.config import Config

    return Config.fromfile(Path(mmdet.__file__).parent / '.mim/configs' / name)


def resolve_config(config, flags, facts, devices):
    from dsanet_mmdet.config.resolve import resolve_paths, resolve_training_config

    return resolve_training_config(resolve_paths(config, flags), flags, facts, devices)


def shrink_model(model):
    """A ResNet and FPN detector's config at a fraction of its width, without pretrained weights."""
    model.backbone.update(depth=18, base_channels=8, init_cfg=None, zero_init_residual=False)
    fpn = model.neck.get('fpn', model.neck)
    fpn.update(in_channels=[8, 16, 32, 64][: model.backbone.num_stages][-len(fpn.in_channels) :], out_channels=32)
    for head in filter(None, (model.get('bbox_head'), model.get('rpn_head'))):
        head.update(in_channels=32, feat_channels=32)
        if 32 % (head.get('norm_cfg') or {}).get('num_groups', 1):
            head.norm_cfg.num_groups = 8
    if 'proposer' in model:
        model.proposer.update(in_channels=64, embed_dims=16, feedforward_channels=16, num_layers=1, init_cfg=None)
        model.bbox_head.embed_dims = 16
    for part in model.get('roi_head', {}).values():
        if isinstance(part, dict):
            part.update({name: 32 for name in part if name.endswith('_channels')})
    return model


def build(cfg):
    from mmdet.registry import MODELS

    return MODELS.build(cfg)


def make_batch(sizes=((64, 96), (96, 64)), boxes=3, classes=3):
    from mmdet.testing import demo_mm_inputs

    shapes = [[3, *size] for size in sizes]
    return demo_mm_inputs(len(sizes), shapes, num_items=[boxes] * len(sizes), num_classes=classes, with_mask=True)


def compute_total_loss(model, data):
    return model.parse_losses(model(**model.data_preprocessor(data, True), mode='loss'))[0]


def activate_parts(model):
    """Gives the layers that start as the identity something to do."""
    for name, parameter in model.named_parameters():
        if name.endswith(('gamma', 'excite.weight')) or (name.endswith('value.weight') and not parameter.any()):
            torch.nn.init.normal_(parameter, std=0.5)
    return model


def read_doc_snippet(page, marker):
    """The first block of Python on a page that has `marker` in it."""
    blocks = re.findall(r'```python\n(.*?)```', (ROOT / page).read_text(), re.DOTALL)
    return next(block for block in blocks if marker in block)
