"""Imported once by the process from which the tests' commands are forked, so that no command repeats these imports."""

import gc
from importlib import import_module

from tests.helpers import GC_THRESHOLD

gc.set_threshold(GC_THRESHOLD)
for name in (
    'dsanet_mmdet.cli',
    'dsanet_mmdet.evaluation.report',
    'dsanet_mmdet.inference.predict',
    'dsanet_mmdet.training.jobs',
    'matplotlib.backends.backend_svg',
    'mmdet.engine',
    'mmdet.visualization',
    'torch.utils.cpp_extension',  # mmengine's collect_env imports it, and with it setuptools.
):
    import_module(name)
import_module('PIL.Image').init()
gc.freeze()
