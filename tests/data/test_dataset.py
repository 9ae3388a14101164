import os
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.datasets import CocoDataset
from mmengine.dataset import default_collate, pseudo_collate
from PIL import Image
from torch.utils.data import DataLoader

from dsanet_mmdet.data import image_check, reader, transfer
from dsanet_mmdet.data.box_format import infer_box_format
from dsanet_mmdet.data.report import describe_overlap
from dsanet_mmdet.data.survey import AnchorCoverage
from dsanet_mmdet.data.transfer import collate_for_transfer
from dsanet_mmdet.errors import UserError
from tests.data.samples import Sample
from tests.helpers import COMMANDS, make_batch


@pytest.fixture
def sample(tmp_path):
    return Sample(tmp_path)


@pytest.mark.parametrize(
    'options',
    [
        dict(test_mode=True),
        dict(filter_cfg=dict(filter_empty_gt=True, min_size=32)),
        dict(indices=2),
        dict(indices=[2, 0]),
    ],
)
def test_clean_coco_gives_what_mmdet_gives(sample, options):
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (48, 64, 3), np.uint8)).save(sample.images / 'noise.jpg')
    sample.document['images'][0]['file_name'] = 'noise.jpg'
    annotations = sample.document['annotations']
    annotations[0].update(segmentation=[[4.5, 6, 24, 6, 24, 16.25]], bbox=[4.13, 6.07, 59.88, 10])
    annotations[1].update(iscrowd=1, segmentation={'size': [48, 64], 'counts': [5, 3067]})
    annotations[3].update(image_id=2, bbox=[3, 3, 0.5, 8])
    ours, stock = sample.dataset(**options), sample.dataset(kind=CocoDataset, **options)
    ours = pickle.loads(pickle.dumps(ours))  # As for a spawned worker
    expected = [{**stock.get_data_info(i), 'ann_file': stock.ann_file} for i in range(len(stock))]
    assert [ours.get_data_info(i) for i in range(len(ours))] == expected
    assert all(np.array_equal(a['img'], b['img']) for a, b in zip(ours, stock, strict=True))
    assert ours.cat_ids == stock.cat_ids


def test_workers_share_the_annotations_as_arrays(sample):
    dataset = sample.dataset()
    columns = [dataset.data_list, *vars(dataset.split.annotations).values(), *vars(dataset.split.files).values()]
    arrays = [column if isinstance(column, np.ndarray) else column.data for column in columns]
    assert all(array.dtype != object for array in arrays)


def test_the_check_is_cached_outside_the_data_until_a_file_changes(sample, tmp_path, monkeypatch):
    sample.dataset()
    before = sorted(tmp_path.rglob('*'))
    with monkeypatch.context() as patch:
        patch.setattr(image_check, '_probe_cached', None)
        patch.setattr(reader, 'parse_annotations', None)
        reader._in_use.clear()
        assert len(sample.dataset()) == 3
    assert sorted(tmp_path.rglob('*')) == before

    sample.document['annotations'][0]['bbox'][0] = 5
    assert sample.dataset().get_data_info(0)['instances'][0]['bbox'][0] == 5
    Image.new('RGB', (9, 9)).save(sample.images / '2.png')
    with pytest.raises(UserError, match='is 9x9'):
        sample.dataset()
    (sample.images / '2.png').unlink()
    with pytest.raises(UserError, match='is missing'):
        sample.dataset()


def test_a_damaged_or_unwritable_cache_only_costs_time(sample, tmp_path, monkeypatch):
    monkeypatch.setenv('DSANET_CACHE', str(tmp_path / 'cache'))
    reader._in_use.clear()
    sample.dataset()
    for path in (tmp_path / 'cache').glob('*.npz'):
        path.write_bytes(path.read_bytes()[:100])
    reader._in_use.clear()
    assert len(sample.dataset()) == 3
    monkeypatch.setenv('DSANET_CACHE', str(sample.path / 'not a directory'))
    assert len(sample.dataset()) == 3


def test_a_file_past_the_limit_is_refused_unread(sample):
    sample.path.touch()
    os.truncate(sample.path, reader.MAX_FILE_BYTES + 1)
    with pytest.raises(UserError, match='limit of 8 GiB'):
        reader.read_annotations(sample.path)


def test_a_cut_off_image_is_found_before_training(sample):
    Image.effect_noise((64, 48), 50).save(sample.images / '2.png')
    os.truncate(sample.images / '2.png', 900)
    with pytest.raises(UserError, match=r'images\[1\]: .*2.png is unreadable'):
        sample.dataset()


def test_boxes_too_small_for_any_anchor_are_judged_at_the_training_size(sample):
    split = sample.dataset().split  # Areas 200, 550, 1200 and 288, in images of 64×48
    assert AnchorCoverage((64, 48), min_area=512).find_small_boxes(split).tolist() == [True, False, False, True]
    assert AnchorCoverage((1000, 72), min_area=512).find_small_boxes(split).tolist() == [True, False, False, False]


def test_an_image_past_the_limit_is_refused_by_its_header(sample):
    (sample.images / '2.png').write_bytes(b'P5 20000 20000 255 ')
    with pytest.raises(UserError, match='exceeds limit'):
        sample.dataset()


def test_images_in_both_splits_are_found_by_their_bytes(tmp_path):
    train, val = Sample(tmp_path / 'train'), Sample(tmp_path / 'val')
    val.move('renamed.png')
    for name in ('2.png', '3.png'):
        Image.new('RGB', (64, 48), 'red').save(val.images / name)
    (line,) = describe_overlap(train.dataset().split, val.dataset().split)
    assert line.endswith('AP: 1 (renamed.png)')


@given(st.integers(0, 10**6), st.integers(30, 300))
def test_box_formats_are_told_apart(seed, count):
    random = np.random.default_rng(seed)
    size = random.uniform(5, 300, (count, 2))
    corner = random.random((count, 2)) * (500 - size)

    def verdict(*columns):
        suspicion = infer_box_format(np.hstack(columns), columns[1].prod(1), np.full((count, 2), 500))
        return suspicion and suspicion[0].split()[0]

    assert verdict(corner, size) is None
    assert verdict(corner + random.uniform(-60, 60, (count, 2)), size) is None
    assert verdict(corner, corner + size) == 'corners'
    assert verdict(corner / 500, size / 500) == 'fractions'
    assert count < 100 or verdict(corner + size / 2, size) == 'centres'


def test_labels_reach_the_main_process_whole_and_without_shared_memory():
    samples = make_batch()['data_samples']
    collate = partial(collate_for_transfer, pseudo_collate)
    (received,) = DataLoader([{'data_samples': item} for item in samples], 2, num_workers=1, collate_fn=collate)
    for item, expected in zip(received['data_samples'], samples, strict=True):
        assert torch.equal(item.gt_instances.bboxes, expected.gt_instances.bboxes)
        assert not item.gt_instances.bboxes.is_shared()


def limit_shared_memory(worker_id):
    transfer.MIN_FREE_BYTES = 2**60


@pytest.mark.parametrize('collate', [pseudo_collate, default_collate])
def test_where_shared_memory_is_small_images_go_through_the_pipe(collate):
    samples = [{'inputs': torch.randn(3, 8, 8)} for _ in range(2)]
    settings = dict(num_workers=1, worker_init_fn=limit_shared_memory, multiprocessing_context=COMMANDS)
    (received,) = DataLoader(samples, 2, collate_fn=partial(collate_for_transfer, collate), **settings)
    torch.testing.assert_close(received, collate(samples))
    assert not received['inputs'][0].is_shared()
