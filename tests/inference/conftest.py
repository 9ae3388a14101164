import pytest
from filelock import FileLock

from dsanet_mmdet import Detector
from tests.helpers import run_dsanet


@pytest.fixture(scope='session')
def checkpoint(demo_run):
    return demo_run / 'epoch_3.pth'


@pytest.fixture(scope='session')
def photos(demo_run):
    return sorted((demo_run / 'scenes/val2017').iterdir())


@pytest.fixture(scope='session')
def detector(checkpoint):
    return Detector(checkpoint, precision='fp32')


@pytest.fixture(scope='session')
def exported(checkpoint):
    with FileLock(f'{(path := checkpoint.parent.with_name("model.onnx"))}.lock'):
        if not path.exists():
            run_dsanet('export', checkpoint, '--out', path).assert_success('match those of PyTorch')
    return path
