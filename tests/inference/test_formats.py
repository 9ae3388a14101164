import csv
import json
import shutil
from urllib.parse import unquote

import globox
import numpy as np
import pytest
import supervision
from PIL import Image
from pycocotools.coco import COCO

from dsanet_mmdet.cli.predict import FORMATS
from dsanet_mmdet.data.images import read_image
from dsanet_mmdet.data.reader import read_split
from dsanet_mmdet.data.sets import open_data
from dsanet_mmdet.data.splits import NamedData
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.inference.formats import WRITERS
from dsanet_mmdet.inference.predict import predict
from tests.helpers import run_dsanet

CLASSES = ['=1+1', 'no', '<é & "x">']
SOURCES = {'a': 'a.png', 'sub_a': 'sub/a.png', 'train_2': 'train.png', 'é_x': 'é\nx.png', 'turned': 'turned.jpg'}
SOURCES |= {'empty': 'empty.png'}


@pytest.fixture
def named(detector, monkeypatch):
    monkeypatch.setattr(detector, 'classes', CLASSES)
    return detector


@pytest.fixture
def inputs(photos, tmp_path):
    (tmp_path / 'in/sub').mkdir(parents=True)
    for name, photo in zip(list(SOURCES.values())[:4], photos, strict=False):
        shutil.copy(photo, tmp_path / 'in' / name)
    (exif := Image.Exif())[0x0112] = 6
    Image.open(photos[4]).crop((0, 0, 128, 112)).save(tmp_path / 'in/turned.jpg', exif=exif, quality=98)
    Image.new('RGB', (90, 70), 'grey').save(tmp_path / 'in/empty.png')
    return tmp_path / 'in'


def read_with_supervision(dataset):
    return {
        path.rpartition('/')[2][:-4]: ([dataset.classes[label] for label in actual.class_id], actual.xyxy)
        for path, _, actual in dataset
    }


def read_with_pycocotools(out):
    coco = COCO(out / 'annotations.json')
    boxes = {image['file_name'][:-4]: coco.imgToAnns[image['id']] for image in coco.imgs.values()}
    return {
        stem: (
            [coco.cats[box['category_id']]['name'] for box in entry],
            [np.reshape(box['bbox'], (2, 2)).cumsum(0) for box in entry],
        )
        for stem, entry in boxes.items()
    }


def read_with_globox(annotations):
    return {
        entry.image_id[:-4]: ([box.label for box in entry.boxes], [box.ltrb for box in entry.boxes])
        for entry in annotations
    }


def read_with_label_studio_formula(out):
    read = {}
    for task in json.loads((out / 'tasks.json').read_text()):
        path = out / unquote(task['data']['image'].removeprefix('/data/local-files/?d='))
        results = task['predictions'][0]['result']
        boxes = [
            np.reshape([entry['value'][key] for key in ('x', 'y', 'width', 'height')], (2, 2)) for entry in results
        ]
        names = [entry['value']['rectanglelabels'][0] for entry in results]
        read[path.stem] = names, [box.cumsum(0) / 100 * Image.open(path).size for box in boxes]
    return read


READERS = {
    'coco': read_with_pycocotools,
    'yolo': lambda out: read_with_supervision(
        supervision.DetectionDataset.from_yolo(f'{out}/images', f'{out}/labels', f'{out}/data.yaml')
    ),
    'voc': lambda out: read_with_globox(globox.AnnotationSet.from_pascal_voc(out / 'Annotations')),
    'cvat': lambda out: read_with_globox(globox.AnnotationSet.from_cvat(out / 'annotations.xml')),
    'label-studio': read_with_label_studio_formula,
}


def read_with_our_reader(out):
    split = read_split(*open_data(NamedData((out,)), needs_training=False, held_out_before=()).splits['val'])
    assert not any('pictures' in split.get_image_path(row) for row in range(len(split)))
    names = np.array(split.annotations.class_names.tolist())[split.annotations.classes]
    stems = (path.rpartition('/')[2][:-4] for path in split.files.paths.tolist())
    return {
        stem: (names[split.get_box_slice(row)].tolist(), split.corners[split.get_box_slice(row)])
        for row, stem in enumerate(stems)
    }


@pytest.mark.parametrize('form', READERS)
def test_other_tools_and_we_read_the_pre_labels_back(named, inputs, tmp_path, form):
    predict(named, [inputs], out := tmp_path / 'out', label_format='voc' if form == 'yolo' else 'yolo')
    predict(named, [inputs], out, label_format=form)
    expected = {stem: named(inputs / name) for stem, name in SOURCES.items()}
    assert [bool(len(actual)) for actual in expected.values()] == [True] * 5 + [False]
    for read in (READERS[form](out), read_with_our_reader(out)):
        assert read.keys() == expected.keys()
        for stem, (names, boxes) in read.items():
            assert names == expected[stem].names
            np.testing.assert_allclose(
                np.reshape(boxes, (-1, 4)), expected[stem].boxes, atol=0.51 if form == 'voc' else 0.02
            )
    upright = np.asarray(Image.open(next(out.glob('*mages/turned.jpg'))))[..., ::-1]
    assert np.abs(upright.astype(int) - read_image(inputs / 'turned.jpg')).mean() < 8


def test_corrected_pre_labels_are_never_replaced(named, inputs, tmp_path):
    predict(named, [inputs], out := tmp_path / 'out', label_format='yolo')
    with pytest.raises(UserError, match='is an input or was modified'):
        predict(named, [out / 'images'], out, label_format='yolo')
    (out / 'labels/a.txt').write_text('0 0.5 0.5 0.1 0.1\n')
    before = {path: path.read_bytes() for path in out.rglob('*') if path.is_file()}
    with pytest.raises(UserError, match=r'a\.txt, which is an input'):
        predict(named, [inputs], out, label_format='coco')
    assert {path: path.read_bytes() for path in out.rglob('*') if path.is_file()} == before


def test_the_spreadsheets_count_every_image_and_hold_no_formula(named, inputs, tmp_path):
    predict(named, [inputs], out := tmp_path / 'out', draws=False, label_format='csv')
    counts, boxes = (
        list(csv.reader((out / name).open(encoding='utf-8-sig', newline=''))) for name in ('counts.csv', 'boxes.csv')
    )
    assert counts[0] == ['file', 'frame', 'total', "'=1+1", *CLASSES[1:]]
    assert len(counts) == 7
    for file, _, total, *by_class in counts[1:]:
        assert list(map(int, by_class)) == [named(file).names.count(name) for name in CLASSES]
        assert int(total) == sum(row[0] == file for row in boxes)
    assert {row[2] for row in boxes[1:]} == {"'=1+1", *CLASSES[1:]}


def test_pre_labels_train(checkpoint, photos, tiny, tmp_path):
    assert tuple(WRITERS) == FORMATS
    run_dsanet(
        'predict', checkpoint, *photos[:10], '--out', tmp_path / 'out', '--format', 'label-studio'
    ).assert_success('10 images')
    run_dsanet('train', tiny, '--data', tmp_path / 'out', '--epochs', 1).assert_success(
        'Label Studio', 'of its 10 images'
    )
