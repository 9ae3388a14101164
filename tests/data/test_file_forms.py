"""COCO files as people bring them: an ordinary one reads like a clean one, and any other is explained."""

import json
import unicodedata

import numpy as np
import pytest
from PIL import Image

from dsanet_mmdet.data.report import describe
from dsanet_mmdet.errors import UserError
from tests.data.samples import CLASSES, Sample, make_picture

TURNS = dict(
    zip(
        range(2, 9),
        ['FLIP_LEFT_RIGHT', 'ROTATE_180', 'FLIP_TOP_BOTTOM', 'TRANSPOSE', 'ROTATE_90', 'TRANSVERSE', 'ROTATE_270'],
        strict=True,
    )
)


def make_exif(orientation):
    data = Image.Exif()
    data[0x0112] = orientation
    return data


def store_rotated(orientation, name='1.jpg'):
    def change(sample):
        sample.resave(
            name,
            lambda image: image.transpose(Image.Transpose[TURNS[orientation]]),
            exif=make_exif(orientation),
            quality=100,
        )

    return change


def renumber_ids(section, field, new):
    return lambda sample: (sample.each(section, id=new), sample.each('annotations', **{field: new}))


def encoded(encoding, **options):
    return lambda sample: setattr(
        sample, 'encode', lambda d: json.dumps(d, **options).replace('\n', '\r\n').encode(encoding)
    )


def parent_category(name):
    return lambda sample: sample.document['categories'].insert(0, {'id': 0, 'name': name, 'supercategory': 'none'})


def bits(count):
    return lambda image: Image.fromarray((np.array(image.convert('L')) > 0).astype(np.uint16) * (2**count - 1))


def content(text):
    return lambda sample: setattr(sample, 'encode', lambda document: text(json.dumps(document)).encode())


def first(section, **changes):
    return lambda sample: sample.document[section][0].update(changes)


SAME_AS_CLEAN = {
    'annotation ids from 0': lambda s: s.each('annotations', id=lambda id: id - 1),
    'annotation ids repeated': lambda s: s.each('annotations', id=1),
    'no annotation ids': lambda s: s.without('annotations', 'id'),
    'annotations not grouped by image': lambda s: s.document['annotations'].insert(0, s.document['annotations'].pop()),
    'categories in another order': lambda s: s.document['categories'].reverse(),
    'category ids swapped': renumber_ids('categories', 'category_id', lambda id: 3 - id),
    'category ids from 0': renumber_ids('categories', 'category_id', lambda id: id - 1),
    'category ids with gaps': renumber_ids('categories', 'category_id', lambda id: id * 45),
    'category ids as strings': renumber_ids('categories', 'category_id', str),
    'image ids from 0': renumber_ids('images', 'image_id', lambda id: id - 1),
    'image ids as words': renumber_ids('images', 'image_id', lambda id: f'frame-{id}'),
    'image ids partly words': renumber_ids('images', 'image_id', lambda id: 'x' if id == 2 else id),
    'image ids beyond 64 bits': renumber_ids('images', 'image_id', lambda id: 2**70 + id),
    'ids as strings on one side': lambda s: s.each('annotations', image_id=str, category_id=str),
    'ids as floats': lambda s: s.each('annotations', image_id=float, category_id=float),
    'unused parent category': parent_category('pets'),
    'unused parent with a real name': parent_category('dog'),
    'spaces around class names': lambda s: s.each('categories', name=lambda name: f' {name} '),
    'every annotation twice': lambda s: s.document['annotations'].extend(
        [{**one, 'id': 9} for one in s.document['annotations']]
    ),
    'boxes drawn backwards': lambda s: s.each('annotations', bbox=lambda b: [b[0] + b[2], b[1], -b[2], b[3]]),
    'boxes rotated in CVAT': lambda s: s.each(
        'annotations',
        bbox=lambda b: [b[0] + (b[2] - b[3]) / 2, b[1] + (b[3] - b[2]) / 2, b[3], b[2]],
        attributes={'rotation': 90.0},
    ),
    'flat names for nested images': lambda s: [
        ((s.images / f'd{id}').mkdir(), (s.images / f'{id}.png').rename(s.images / f'd{id}/{id}.png'))
        for id in (1, 2, 3)
    ],
    'no info or licenses': lambda s: [s.document.pop(key) for key in ('info', 'licenses')],
    'null info and licenses': lambda s: s.document.update(info=None, licenses=None),
    'no area, iscrowd or segmentation': lambda s: s.without('annotations', 'area', 'iscrowd', 'segmentation'),
    'null area, iscrowd and segmentation': lambda s: s.each('annotations', area=None, iscrowd=None, segmentation=None),
    'area 0': lambda s: s.each('annotations', area=0),
    'area NaN': lambda s: s.each('annotations', area=float('nan')),
    'iscrowd as a boolean': lambda s: s.each('annotations', iscrowd=False),
    'iscrowd as a word': lambda s: s.each('annotations', iscrowd='False'),
    'numbers as strings': lambda s: s.each('annotations', bbox=lambda box: list(map(str, box)), area=str, iscrowd=str),
    'sizes as strings': lambda s: s.each('images', width=str, height=str),
    'sizes as floats': lambda s: s.each('images', width=float, height=float),
    'no sizes': lambda s: s.without('images', 'width', 'height'),
    'backslashes': lambda s: s.move('images/a.png', 'images\\a.png'),
    'the directory named twice': lambda s: s.move('a.png', 'images\\a.png'),
    'a relative path from elsewhere': lambda s: s.move('batch/a.png', '..\\..\\upload\\5\\a.png'),
    'an absolute path from elsewhere': lambda s: s.move('a.png', '/home/someone/a.png'),
    'a Windows drive': lambda s: s.move('a.PNG', 'C:\\Data\\a.png'),
    'accents, CJK and spaces': lambda s: s.move('été 猫/a b.png'),
    'accents split by macOS': lambda s: s.move(unicodedata.normalize('NFD', 'é.png'), 'é.png'),
    'UTF-8 BOM': encoded('utf-8-sig'),
    'UTF-16': encoded('utf-16'),
    'UTF-16 big-endian': encoded('utf-16-be'),
    'CRLF': encoded('utf-8', indent=2),
    **{
        f'{mode} PNG': lambda s, mode=mode: s.resave('a.png', lambda x: x.convert(mode))
        for mode in ('1', 'L', 'LA', 'RGBA', 'P')
    },
    'palette with transparency': lambda s: s.resave('a.png', lambda x: x.convert('P'), transparency=b'\x80'),
    'CMYK JPEG': lambda s: s.resave('a.jpg', lambda x: x.convert('CMYK'), quality=100),
    '16-bit PNG': lambda s: s.resave('a.png', bits(16)),
    '16-bit TIFF': lambda s: s.resave('a.tif', bits(16)),
    '12 bits in a 16-bit PNG': lambda s: s.resave('a.png', bits(12)),
    'BMP': lambda s: s.resave('a.bmp', lambda x: x),
    'a PNG named .jpg': lambda s: s.move('a.jpg'),
    **{f'EXIF orientation {orientation}': store_rotated(orientation) for orientation in TURNS},
    **{f'EXIF orientation in {suffix}': store_rotated(6, f'a.{suffix}') for suffix in ('png', 'webp')},
    'EXIF orientation in TIFF': lambda s: s.resave(
        'a.tif', lambda x: x.transpose(Image.Transpose.ROTATE_90), exif=make_exif(6)
    ),
    'EXIF that the labelling tool ignored': lambda s: s.resave('a.jpg', lambda x: x, exif=make_exif(6), quality=100),
}

REFUSED = {
    'corners': (lambda s: s.each('annotations', bbox=lambda b: [*b[:2], b[0] + b[2], b[1] + b[3]]), 'corners'),
    'fractions': (lambda s: s.each('annotations', bbox=lambda box: [x / 64 for x in box]), 'fractions of the image'),
    'missing images': (
        lambda s: s.each('images', file_name=lambda name: f'x{name}'),
        r'(?s)3 of its images.*x1.png is missing',
    ),
    'not an image': (lambda s: (s.images / '2.png').write_text('<html>'), r'images\[1\]: .*2.png is unreadable'),
    'an empty image file': (lambda s: (s.images / '2.png').write_text(''), '2.png is unreadable'),
    'another size': (first('images', width=128), r'images\[0\]: 1.png is 64x48, but its record says 128x48'),
    'stored size, upright boxes': (
        lambda s: (store_rotated(6)(s), first('images', width=48, height=64)(s)),
        'record says 48x64',
    ),
    'two files fit': (
        lambda s: (
            s.move('a/x.png', 'C:\\x.png'),
            (s.images / 'b').mkdir(),
            make_picture(2).save(s.images / 'b/x.png'),
        ),
        'ambiguous',
    ),
    'one file for two records': (first('images', file_name='other/2.png'), 'both fit only 2.png'),
    'missing, and in another directory': (lambda s: s.move('old/1.png', '1.png'), 'old/1.png may be another picture'),
    'its directory is missing': (lambda s: s.move('val/1.png', 'train/1.png'), 'val/1.png may be another picture'),
    'truncated': (content(lambda text: text[:200]), 'truncated'),
    'empty file': (content(lambda text: ''), 'is empty'),
    'a trailing comma': (content(lambda text: text.replace('}]', '},]', 1)), 'not valid JSON.*line 1'),
    'XML': (content(lambda text: '<annotation/>'), 'not JSON'),
    'results': (content(lambda text: '[{"image_id": 1, "score": 1}]'), 'detection results.*"images", "annotations"'),
    'LabelMe': (content(lambda text: '{"shapes": []}'), 'LabelMe'),
    'a code page': (
        lambda s: (s.document.update(info='é'), encoded('cp1252', ensure_ascii=False)(s)),
        'Save it as UTF-8',
    ),
    'image ids repeated': (first('images', id='2'), r'images\[0\] and images\[1\] both have the id'),
    'an unknown image': (first('annotations', image_id=9), r'annotations\[0\] \(id 1\): its image_id 9'),
    'an unknown category': (first('annotations', category_id=9), 'its category_id 9'),
    'no bbox': (lambda s: s.without('annotations', 'bbox'), 'has no "bbox"'),
    'a short bbox': (first('annotations', bbox=[1, 2, 3]), 'not the four numbers'),
    'NaN in a bbox': (first('annotations', bbox=[1, 2, 3, float('nan')]), 'not the four numbers'),
    'no annotations': (lambda s: s.document.update(annotations=[]), 'Nothing is left to train on'),
    'only flat boxes': (lambda s: s.each('annotations', bbox=[5, 5, 0, 9]), 'Removed: 4 boxes without area'),
}


@pytest.fixture
def sample(tmp_path):
    return Sample(tmp_path)


@pytest.fixture(scope='module')
def clean(tmp_path_factory):
    return Sample(tmp_path_factory.mktemp('clean')).read_training_samples()


def test_the_clean_file(clean):
    assert [image[:2] for image in clean[:2]] == [
        ([[4, 6, 24, 16], [30, 20, 55, 42]], ['cat', 'dog']),
        ([[10, 4, 50, 34]], ['dog']),
    ]


@pytest.mark.parametrize('form', SAME_AS_CLEAN)
def test_an_ordinary_file_trains_and_scores_like_a_clean_one(sample, clean, form):
    SAME_AS_CLEAN[form](sample)
    assert sample.read_training_samples() == clean
    assert sample.dataset().split.annotations.class_names.tolist() in (['cat', 'dog'], ['dog', 'cat'])
    for backend in ('hotcoco', 'pycocotools'):
        assert sample.score_perfect_detections(backend=backend)['coco/bbox_mAP'] == pytest.approx(1)


@pytest.mark.parametrize('form', REFUSED)
def test_a_broken_file_is_named_with_the_cause(sample, form):
    change, message = REFUSED[form]
    change(sample)
    with pytest.raises(UserError, match=message) as error:
        sample.dataset()
    assert 'labels.json' in str(error.value)


def test_classes_in_another_order_are_matched_by_name(sample, clean):
    assert sample.read_training_samples(('dog', 'cat')) == clean
    assert sample.score_perfect_detections(('dog', 'cat'))['coco/bbox_mAP'] == pytest.approx(1)


def test_class_names_with_accents_and_cjk(sample):
    sample.each('categories', name={'cat': unicodedata.normalize('NFD', 'chaton été'), 'dog': '犬'}.get)
    encoded('utf-16', ensure_ascii=False)(sample)
    assert sample.read_training_samples(('犬', 'chaton été'))[0][1] == ['chaton été', '犬']


@pytest.mark.parametrize(
    ('classes', 'test_mode', 'message'),
    [
        (('cat', 'dgo'), False, "'dgo' \\(nearest: 'dog'\\)"),
        (('cat'), False, r"comma is missing.*classes=\('cat',\)"),
        (('cat', 'cat'), False, 'repeat'),
        (('cat', 'Dog'), True, "nearest: 'dog'"),
        (('bird',), True, "'bird'"),
    ],
)
def test_wrong_class_names_are_refused(sample, classes, test_mode, message):
    with pytest.raises(UserError, match=message):
        sample.dataset(classes, test_mode=test_mode)


def test_validation_may_lack_and_add_classes(sample):
    sample.document['categories'].append({'id': 7, 'name': 'fox'})
    sample.document['annotations'].append({'image_id': 1, 'category_id': 7, 'bbox': [1, 1, 9, 9]})
    classes = ('bird', 'dog', 'cat')
    assert sample.score_perfect_detections(classes)['coco/bbox_mAP'] == pytest.approx(1)
    report = '\n'.join(describe(sample.dataset(classes, test_mode=True).split, classes, {}))
    assert "of classes that the model does not have ('fox'): 1" in report
    assert "not in this file: 'bird'" in report


def test_odd_boxes_are_clipped_or_skipped_and_counted(sample):
    odd = [
        dict(bbox=[-5, 40, 20, 20]),
        dict(bbox=[5, 5, 0, 9]),
        dict(bbox=[70, 5, 9, 9]),
        dict(bbox=[1, 1, 9, 9], iscrowd=1),
    ]
    sample.document['annotations'][3:] = [{'image_id': 2, 'category_id': 1, **record} for record in odd]
    dataset = sample.dataset(filter_cfg=dict(filter_empty_gt=True))
    assert len(dataset) == 2
    assert [(item['bbox'], item['ignore_flag']) for item in dataset.get_data_info(1)['instances'][1:]] == [
        ([0, 40, 15, 48], 0),
        ([1, 1, 10, 10], 1),
    ]
    lines = describe(dataset.split, CLASSES, dataset.filtered)[1:]
    assert all(line.endswith(': 1') for line in lines)
    for line, word in zip(
        lines, ['without boxes', 'filter_empty_gt', 'crowd', 'clipped', 'without area', 'outside'], strict=True
    ):
        assert word in line


def test_a_filter_that_leaves_nothing_is_named(sample):
    with pytest.raises(UserError, match=r'3 images with a side under filter_cfg\.min_size=100'):
        sample.dataset(filter_cfg=dict(min_size=100))


def test_results_carry_the_files_own_ids(sample, tmp_path):
    renumber_ids('images', 'image_id', lambda id: f'00{id}')(sample)
    renumber_ids('categories', 'category_id', {1: 'c', 2: 90}.get)(sample)
    sample.score_perfect_detections(('dog', 'cat'), outfile_prefix=str(tmp_path / 'results'))
    results = json.loads((tmp_path / 'results.bbox.json').read_text())
    assert results[:2] == [
        {'image_id': '001', 'category_id': 'c', 'bbox': [4, 6, 20, 10], 'score': 1},
        {'image_id': '001', 'category_id': 90, 'bbox': [30, 20, 25, 22], 'score': 1},
    ]


def test_an_unlabelled_file_keeps_a_real_class_0(sample):
    sample.document.update(
        annotations=[], categories=[dict(id=id, name=name, supercategory='none') for id, name in enumerate(CLASSES)]
    )
    assert sample.dataset(test_mode=True).cat_ids == [0, 1]
