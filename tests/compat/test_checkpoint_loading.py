import os
import pickle

import numpy as np
import pytest
import torch
from mmengine.logging import HistoryBuffer
from mmengine.runner import CheckpointLoader

from dsanet_mmdet.errors import UserError
from dsanet_mmdet.runs.checkpoint import read_checkpoint


class Call:
    def __init__(self, function, *args):
        self.recipe = function, args

    def __reduce__(self):
        return self.recipe


def test_stock_checkpoints_load_and_nothing_stays_allowed(tmp_path):
    history = {'log_scalars': {'loss': HistoryBuffer([1.0, 3.0], [1, 1])}, 'best': np.float64(0.5)}
    torch.save({'state_dict': {'w': torch.ones(1)}, 'message_hub': history}, tmp_path / 'stock.pth')
    loaded = CheckpointLoader.load_checkpoint(str(tmp_path / 'stock.pth'))['message_hub']
    assert (loaded['log_scalars']['loss'].mean(), loaded['best']) == (2, 0.5)
    with pytest.raises(pickle.UnpicklingError):
        torch.load(tmp_path / 'stock.pth')


@pytest.mark.parametrize('trick', ['call', 'getattr', 'object array'])
def test_code_in_a_checkpoint_is_not_run(tmp_path, trick, monkeypatch):
    monkeypatch.setenv('TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD', '1')  # The remedy that people find for stock mmdet
    marker = Call(os.mkdir, str(tmp_path / 'ran'))
    payload = {'call': marker, 'getattr': Call(getattr, HistoryBuffer, '__init__'), 'object array': np.array([marker])}
    torch.save({'state_dict': {'w': torch.ones(1)}, 'meta': {'x': payload[trick]}}, tmp_path / 'bad.pth')
    with pytest.raises(UserError, match='holds code'):
        read_checkpoint(tmp_path / 'bad.pth')
    assert not (tmp_path / 'ran').exists()


def test_an_unreachable_hub_names_the_way_round():
    with pytest.raises(UserError, match='--pretrained FILE'):
        CheckpointLoader.load_checkpoint('hf://timm/not-cached')
