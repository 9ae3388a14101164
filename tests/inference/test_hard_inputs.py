"""Crowded, huge and 16-bit images, and awkward directories and video, from training to ONNX."""

import json
import shutil
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
import torch

from dsanet_mmdet import Detector
from dsanet_mmdet.data.images import UnreadableImageError, read_image
from dsanet_mmdet.errors import ResultWarning
from dsanet_mmdet.inference import predict
from dsanet_mmdet.inference.video import VideoReader
from dsanet_mmdet.runs.checkpoint import read_checkpoint
from tests.helpers import read_metrics, run_dsanet, write_tiny_config


@pytest.fixture(scope='module')
def mosaic(demo_run, photos, tmp_path_factory):
    """63 scenes in one image, as a set of its own."""
    directory = tmp_path_factory.mktemp('mosaic')
    document = json.loads((demo_run / 'scenes/annotations/instances_val2017.json').read_text())
    canvas = np.zeros((9 * 128, 7 * 128, 3), np.uint8)
    document['annotations'] = [record for record in document['annotations'] if record['image_id'] <= 63]
    for index, photo in enumerate(photos[:63]):
        (y, x), pixels = 128 * np.array(divmod(index, 7)), read_image(photo)
        canvas[y : y + len(pixels), x : x + 128] = pixels
        for record in (record for record in document['annotations'] if record['image_id'] == index + 1):
            record.update(image_id=0, bbox=np.add(record['bbox'], (x, y, 0, 0)).tolist())
    cv2.imwrite(str(directory / 'all.png'), canvas)
    (directory / 'labels.json').write_text(json.dumps({**document, 'images': [dict(id=0, file_name='all.png')]}))
    assert len(document['annotations']) > 100
    return directory


def test_tiles_find_what_the_pictures_give_alone_and_shrinking_is_warned_of(checkpoint, detector, photos, mosaic):
    alone = sum(map(len, detector(photos[:63])))
    assert len(Detector(checkpoint, precision='fp32', tile=(128, 128))(mosaic / 'all.png')) == pytest.approx(
        alone, rel=0.15
    )
    assert len(Detector(checkpoint, tile=(128, 128), max_detections=7)(mosaic / 'all.png')) == 7
    with pytest.warns(ResultWarning, match='shrunk to 11%.*--tile'):
        assert len(Detector(checkpoint)(mosaic / 'all.png')) < alone / 4


def test_testing_in_tiles_raises_the_limits(demo_run, mosaic, tmp_path):
    command = ['test', demo_run, '--data', mosaic, '--work-dir', tmp_path]
    run_dsanet(*command).assert_success('all of it is tested on', '--tile WxH')
    run_dsanet(*command, '--tile', 128).assert_success('up to 200 detections')
    assert read_metrics(tmp_path)['coco/bbox_mAP_50'] == pytest.approx(
        read_metrics(demo_run)['coco/bbox_mAP_50'], abs=0.15
    )
    assert read_metrics(tmp_path)['coco/bbox_AR@200'] >= read_metrics(tmp_path)['coco/bbox_AR@100']


def test_a_large_image_trains_on_tiles_resumes_and_predicts_at_that_scale(mosaic, tmp_path):
    auto = "auto_defaults = dict(scale=(96, 96))\ntrain_pipeline[2].scale = test_pipeline[1].scale = 'auto'"
    data = [
        f'--{split}-{kind}={path}'
        for split in ('train', 'val')
        for kind, path in (('ann', mosaic / 'labels.json'), ('images', mosaic))
    ]
    command = ['train', write_tiny_config(tmp_path / 'auto.py', auto), *data, '--work-dir', tmp_path / 'run']
    run_dsanet(*command, '--epochs', 1).assert_success('in tiles', 'up to 200 detections')
    run_dsanet(*command, '--epochs', 2, '--resume').assert_success('resumed epoch: 1')
    record = read_checkpoint(tmp_path / 'run/epoch_2.pth').record
    assert (record.viewing.tile, record.model['test_cfg']['max_per_img']) == ((192, 192), 200)
    assert 0.6 < record.test_pipeline[1]['zoom_range'][0] <= 1
    assert len(Detector(tmp_path / 'run').prepare(read_image(mosaic / 'all.png')).tiling.cells) > 12


def test_12_bit_data_trains_and_predicts_like_8_bit_data(finished_run, tiny, scenes, tmp_path):
    deep = shutil.copytree(scenes, tmp_path / 'deep')
    for path in deep.rglob('*.png'):
        cv2.imwrite(str(path), read_image(path).astype(np.uint16) << 4)
    run_dsanet('train', tiny, '--data', deep, '--work-dir', tmp_path / 'run').assert_success(
        'pixel values from 0 to 4096'
    )
    assert read_metrics(tmp_path / 'run') == read_metrics(finished_run)
    dark = read_image(scenes / 'val2017/0001.png') // 5  # On its own, it would be taken for 10 bits.
    detector = Detector(tmp_path / 'run', score_thr=0, precision='fp32')
    assert np.array_equal(detector(dark.astype(np.uint16) << 4).scores, detector(dark).scores)
    with pytest.warns(ResultWarning, match='trained for 0 to 4096'):
        detector(dark.astype(np.uint16) << 10)


def test_a_directory_hides_no_picture(detector, photos, tmp_path, capsys):
    for name in ('in/a.png', 'in/no suffix', 'in/raw.NEF', 'in/.thumbs/a.png', 'elsewhere/b.png', 'in/notes.txt'):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(__file__ if name.endswith('txt') else photos[0], tmp_path / name)
    (tmp_path / 'in/linked').symlink_to(tmp_path / 'elsewhere')
    (tmp_path / 'in/loop').symlink_to(tmp_path / 'in')
    cv2.imwritemulti(str(tmp_path / 'in/stack.tif'), [read_image(photos[0])] * 2)
    assert predict.predict(detector, [tmp_path / 'in'], tmp_path / 'out') == 1
    records = json.loads((tmp_path / 'out/predictions.json').read_text())
    actual = {(record['file_name'].partition('/in/')[2], record.get('frame')) for record in records}
    assert actual == {('a.png', None), ('no suffix', None), ('linked/b.png', None), ('stack.tif', 0), ('stack.tif', 1)}
    said = capsys.readouterr().err
    assert all(name in said for name in ('raw.NEF', '.thumbs', 'notes.txt'))


def write_video(path, moments):
    random = np.random.default_rng(0)
    with av.open(str(path), 'w') as container:
        stream = container.add_stream('libx264', 50, time_base=Fraction(1, 1000))
        stream.cctx.width, stream.cctx.height = 96, 64
        for moment in moments:
            frame = av.VideoFrame.from_ndarray(random.integers(0, 255, (64, 96, 3), np.uint8), format='rgb24')
            frame.pts, frame.time_base = moment, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


@pytest.mark.parametrize('suffix', ['mp4', 'mkv'])
def test_a_variable_frame_rate_is_read_whole_and_late_damage_is_reported(tmp_path, suffix):
    write_video(path := tmp_path / f'clip.{suffix}', np.cumsum([20] * 50 + [100] * 20 + [20] * 30).tolist())
    assert len(list(VideoReader(path))) == 100
    whole = path.read_bytes()
    late = len(whole) * 94 // 100
    for damaged in (whole[:late], whole[:late] + bytes(len(whole) // 50) + whole[late + len(whole) // 50 :]):
        path.write_bytes(damaged)
        with pytest.raises(UnreadableImageError, match='damaged or cut short'):
            list(VideoReader(path))


def test_awkward_class_names_stay_text_in_every_command(tiny, scenes, tmp_path):
    names = ['红细胞', 'two\nlines \\ "quoted\'', '{{x}} {{fileDirname}} {{$HOME:x}} {{_base_.y}} /a $b$ %s']
    data = shutil.copytree(scenes, tmp_path / 'data')
    for path in data.glob('annotations/*.json'):
        document = json.loads(path.read_text())
        document['categories'] = [dict(id=id, name=name) for id, name in enumerate(names, 1)]
        path.write_text(json.dumps(document))
    run, options = tmp_path / 'run', ['--cfg-options', 'val_evaluator.classwise=True']
    run_dsanet('train', tiny, '--data', data, '--work-dir', run, '--epochs', 1, *options).assert_success()
    run_dsanet('train', '--resume', run, '--epochs', 2).assert_success('resumed epoch: 1')
    run_dsanet('test', run, '--show-dir', 'shown').assert_success()
    run_dsanet('check-data', data, '--sheet', tmp_path / 'sheet.jpg').assert_success('红细胞')
    assert Detector(run).classes == names == list(torch.load(run / 'epoch_2.pth')['meta']['dataset_meta']['classes'])
