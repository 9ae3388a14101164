import gc
import os
import tempfile
from contextlib import nullcontext

os.environ['OMP_NUM_THREADS'] = '1'
os.environ['HF_HUB_OFFLINE'] = os.environ['ORT_DISABLE_TELEMETRY'] = '1'
CACHE = tempfile.TemporaryDirectory()
os.environ['DSANET_CACHE'] = os.environ['HF_HUB_CACHE'] = CACHE.name
os.environ['PYTORCH_NVML_BASED_CUDA_CHECK'] = '1'  # The default check makes CUDA unusable in forked processes.
os.environ['MLFLOW_DISABLE_TELEMETRY'] = 'true'
os.environ.pop('PYTHONDONTWRITEBYTECODE', None)  # Or each new interpreter would compile the package again.

import mmcv  # noqa: E402
import pytest  # noqa: E402
import torch  # noqa: E402
from filelock import FileLock  # noqa: E402
from hypothesis import settings  # noqa: E402
from mmengine.registry import init_default_scope  # noqa: E402

from dsanet_mmdet.compat.missing_ops import has_compiled_ops  # noqa: E402
from dsanet_mmdet.data.scenes import write_scenes  # noqa: E402
from dsanet_mmdet.runtime.process import tune_process  # noqa: E402
from tests.helpers import GC_THRESHOLD, run_dsanet, run_dsanet_in_new_interpreter, write_tiny_config  # noqa: E402
from tests.simulated_gpu import simulate_gpu  # noqa: E402

gc.set_threshold(GC_THRESHOLD)
tune_process()
settings.register_profile('seeded', derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile('seeded')
init_default_scope('mmdet')


def pytest_runtest_setup(item):
    if item.get_closest_marker('gpu') and not torch.cuda.is_available():
        pytest.skip('needs a CUDA device')


@pytest.fixture(autouse=True)
def same_start():
    torch.manual_seed(0)
    init_default_scope('mmdet')


@pytest.fixture(params=['cpu', 'simulated', pytest.param('cuda', marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == 'simulated' and has_compiled_ops(mmcv):
        pytest.skip('the simulation does not reach into compiled ops')
    monkeypatch.setattr(torch.backends.cudnn, 'allow_tf32', False)
    with simulate_gpu() if request.param == 'simulated' else nullcontext():
        yield 'cpu' if request.param == 'cpu' else 'cuda'


@pytest.fixture(scope='session')
def scenes(tmp_path_factory):
    directory = tmp_path_factory.mktemp('scenes')
    write_scenes(directory, train=12, val=5, size=64)
    return directory


@pytest.fixture(scope='session')
def tiny(tmp_path_factory):
    return write_tiny_config(tmp_path_factory.mktemp('config') / 'tiny.py')


@pytest.fixture(scope='session')
def finished_run(tmp_path_factory, tiny, scenes):
    """Three epochs of three iterations. Copy it before you change it."""
    directory = tmp_path_factory.mktemp('run')
    run_dsanet('train', tiny, '--data', scenes, '--work-dir', directory).assert_success()
    return directory


@pytest.fixture(scope='session')
def demo_run(tmp_path_factory):
    """A detector that finds things. The workers of one test run share it."""
    base = tmp_path_factory.getbasetemp()
    directory = (base.parent if 'PYTEST_XDIST_WORKER' in os.environ else base) / 'demo'
    with FileLock(f'{directory}.lock'):
        if not directory.exists():
            flags = ['--epochs', 3, '--precision', 'fp32', '--work-dir', directory]
            run_dsanet_in_new_interpreter('demo', *flags).assert_success('Pictures: ')
    return directory
