import pytest
import torch

from dsanet_mmdet.config.flags import Flags
from dsanet_mmdet.data.reader import read_split
from dsanet_mmdet.data.sets import open_data
from dsanet_mmdet.data.splits import NamedData
from dsanet_mmdet.models.detr import DetrProposer
from dsanet_mmdet.runs.config_files import load_config
from dsanet_mmdet.training import config_selection
from dsanet_mmdet.training.config_selection import ProposalMatch, compute_known_fraction
from tests.helpers import read_scalars, run_dsanet, shrink_model


@pytest.mark.parametrize(
    ('seen', 'share'),
    [
        ([('cat', 17), ('cat', 18), ('cat', None), ('cat', None)], 0.5),
        ([('cat', 17)] * 9 + [('cell', None)], 0.5),
        ([('king', 84), ('queen', 84), ('jack', 84), ('ace', 84)], 0.25),
        ([], 0),
    ],
)
def test_an_object_is_known_only_if_it_is_found_and_told_apart(seen, share):
    assert compute_known_fraction([ProposalMatch(*pair) for pair in seen]) == share


@pytest.mark.parametrize(('objectness', 'chosen'), [(3, config_selection.GUIDED), (-3, config_selection.FINE_TUNED)])
def test_the_choice_follows_what_detr_finds_in_the_training_images(scenes, monkeypatch, objectness, chosen):
    def small(name):
        shrink_model((cfg := load_config(name)).model)
        return cfg

    def knows_every_training_box(self, x, canvas, forward=DetrProposer.forward):
        corners = torch.from_numpy(split.corners).float() * canvas[1] / 64
        self.class_labels_classifier.weight.copy_(100 * torch.eye(92, 16))
        return forward(self, x, canvas)._replace(
            boxes=torch.cat([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]], 1)[None],
            objectness=torch.full((1, len(corners)), objectness),
            embeddings=torch.eye(16)[split.annotations.classes.tolist()][None],
        )

    split = read_split(scenes / 'annotations/instances_train2017.json', scenes / 'train2017')
    monkeypatch.setattr(config_selection, 'load_config', small)
    monkeypatch.setattr(DetrProposer, 'forward', knows_every_training_box)
    choice = config_selection.choose_config(Flags(), open_data(NamedData((scenes,))))
    assert choice.config == chosen
    assert f'tells apart {int(objectness > 0):.0%}' in choice.reason


def test_data_alone_trains_in_a_directory_of_its_name_and_resumes(scenes, tmp_path):
    command = ['train', '--data', scenes, '--image-size', 64, '--resume']
    run_dsanet(*command, cwd=tmp_path).assert_failure(
        'Could not fetch model.safetensors from hf://facebook/detr-resnet-50', '--pretrained FILE'
    )
    run_dsanet(*command, '--pretrained', 'none', '--epochs', 1, cwd=tmp_path).assert_success(
        f'Chose {config_selection.SMALL}'
    )
    assert 'Chose' not in run_dsanet(*command, '--epochs', 2, cwd=tmp_path).assert_success().output
    assert len(read_scalars(tmp_path / 'work_dirs' / scenes.name, 'coco/bbox_mAP')) >= 2
    run_dsanet('train', '--data', scenes, cwd=tmp_path).assert_failure('--overwrite')
