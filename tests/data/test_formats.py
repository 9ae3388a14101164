"""Each format, in each arrangement, gives the boxes that were drawn, or a message that says why not."""

import json
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from dsanet_mmdet.data.formats import voc as voc_format
from dsanet_mmdet.data.reader import read_split
from dsanet_mmdet.data.sets import open_data
from dsanet_mmdet.data.splits import NamedData
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.evaluation.metric import CheckedCocoMetric
from tests.data import writers as w
from tests.data.samples import CLASSES, OBJECTS, Sample, make_clean_document
from tests.data.writers import write_file, write_images

NAMES = 'names: [cat, dog]\n'
DRAWN = sorted((str(image), CLASSES[label - 1], *box) for image, label, box in OBJECTS)
TRAIN, VAL = (1, 2), (3,)


def read_splits(*paths, **options):
    data = open_data(NamedData(paths, **options), needs_training=False, held_out_before=())
    return {name: read_split(*entry) for name, entry in data.splits.items()}


def read_boxes(*splits):
    return sorted(
        (Path(split.files.paths[image]).stem[-1], split.annotations.class_names[label], *box.round(2).tolist())
        for split in splits
        for image, label, box in zip(
            split.annotations.images, split.annotations.classes, split.annotations.boxes, strict=True
        )
    )


def write_yolo_set(root, pictures='images/{}', labels='labels/{}', yaml=NAMES, val='val', name='data.yaml', **options):
    for split, ids in (('train', TRAIN), (val, VAL)):
        write_images(root / pictures.format(split), ids)
        w.write_yolo(root / labels.format(split), ids, **options)
    write_file(root / name, yaml)


def write_voc_devkit(root):
    write_images(root / 'VOC2012/JPEGImages', name='{}.jpg'), write_images(root / 'VOC2012/SegmentationClass')
    w.write_voc(root / 'VOC2012/Annotations')
    for name, text in dict(train='1\r\n2\r\n', val='3\n\n', trainval='1\n2\n3', cat_train='1 -1').items():
        write_file(root / f'VOC2012/ImageSets/Main/{name}.txt', text)


def write_coco_set(root, file, directory, prefix=''):
    for split, ids in (('train', TRAIN), ('val', VAL)):
        document = make_clean_document()
        document['images'] = [
            dict(one, file_name=prefix.format(split) + one['file_name'])
            for one in document['images']
            if one['id'] in ids
        ]
        document['annotations'] = [one for one in document['annotations'] if one['image_id'] in ids]
        write_file(root / file.format(split), json.dumps(document)), write_images(root / directory.format(split), ids)


def write_cvat_project(root):
    (
        write_images(root / 'images/Train', TRAIN),
        write_images(root / 'images/Validation', VAL),
        write_images(root / 'images/Validation', (1,)),
    )
    w.write_cvat(root / 'annotations.xml', subset=lambda id: f'subset="{"Train" if id in TRAIN else "Validation"}"')


SPLIT = {
    'YOLO, a stale path': lambda r: write_yolo_set(r, yaml=f'path: /home/x/y\ntrain: images/train\nval: images/val\n{NAMES}'),
    "YOLO, Roboflow's": lambda r: write_yolo_set(r, '{}/images', '{}/labels', f'train: ../train/images\nval: ../valid/images\ntest: ../test/images\n{NAMES}', 'valid'),
    'YOLO, Windows paths': lambda r: write_yolo_set(r, yaml=f'train: C:\\d\\images\\train\nval: C:\\d\\images\\val\n{NAMES}', name='my set.yml'),
    'YOLO, labels beside the images': lambda r: write_yolo_set(r, '{}', '{}', 'cat\ndog\n', 'test', 'train/classes.txt'),
    'YOLO, names as a mapping': lambda r: write_yolo_set(r, yaml='names:\n  1: dog\n  0: cat\ndownload: !!python/object/apply:os.abort []'),
    'YOLO, lists of images': lambda r: (
        write_images(r / 'obj'), w.write_yolo(r / 'obj'), write_file(r / 'obj.names', 'cat\ndog'),
        write_file(r / 'train.txt', 'data/obj/1.png\n./obj/2.png\n'), write_file(r / 'valid.txt', '/content/darknet/data/obj/3.png'),
    ),
    'YOLO, polygons': lambda r: write_yolo_set(r, row=w.format_polygon_row),
    'YOLO, confidences': lambda r: write_yolo_set(r, row=lambda *own: f'{w.format_yolo_row(*own)} 0.87'),
    'YOLO, tabs and blank lines': lambda r: write_yolo_set(r, row=lambda label, *box: w.format_yolo_row(f'{label}.0', *box).replace(' ', '\t') + '\r\n'),
    'YOLO, UTF-16': lambda r: write_yolo_set(r, encode=lambda text: text.encode('utf-16')),
    'YOLO, a BOM': lambda r: write_yolo_set(r, encode=lambda text: text.encode('utf-8-sig')),
    'YOLO, declared keypoints': lambda r: write_yolo_set(r, yaml=f'{NAMES}kpt_shape: [1, 3]', row=lambda *own: f'{w.format_yolo_row(*own)} .5 .5 2'),
    'YOLO beside VOC': lambda r: (write_yolo_set(r), w.write_voc(r / 'xml', change=lambda text: text.replace('cat', 'fox'))),
    'VOC, the devkit': write_voc_devkit,
    'VOC, beside the images': lambda r: [(write_images(r / name, ids), w.write_voc(r / name, ids)) for name, ids in (('Training', TRAIN), ('validation', VAL))],
    'COCO, annotations/train.json': lambda r: write_coco_set(r, 'annotations/{}.json', 'images'),
    'COCO, a directory a split': lambda r: write_coco_set(r, '{}/labels.json', '{}/data'),
    'COCO, paths from the root': lambda r: write_coco_set(r, 'pets_{}.json', 'images/{}', 'images/{}/'),
    'COCO, with captions': lambda r: (write_coco_set(r, 'a/instances_{}2014.json', '{}2014'), write_file(r / 'a/captions_val2014.json', '{"images": []}')),
    'CVAT, a project': write_cvat_project,
}  # fmt: skip


def write_voc_with(old, new):
    return lambda r: (write_images(r / 'photos'), w.write_voc(r / 'marks', change=lambda text: text.replace(old, new)))


def write_rotated_cvat_box(label, x, y, width, height):
    corner = x + (width - height) / 2, y + (height - width) / 2
    return w.format_cvat_box(label, *corner, height, width).replace('/>', ' rotation="90"/>')


def add_annotators(tasks):
    tasks[0]['annotations'] += [
        dict(result=[], updated_at='2023'),
        dict(result=[], updated_at='2025', was_cancelled=True),
    ]
    tasks += [tasks[1], dict(annotations=[], data=dict(image='/data/upload/unlabelled.png'))]


UNSPLIT = {
    'VOC, sibling directories': write_voc_with('', ''),
    'VOC, a size of 0': write_voc_with('<width>64', '<width>0'),
    'VOC, floats': write_voc_with('</xmin>', '.0</xmin>'),
    'VOC, swapped corners': lambda r: (write_images(r), w.write_voc(r, change=lambda text: text.replace('xmin', 'X').replace('xmax', 'xmin').replace('X', 'xmax'))),
    'VOC, parts': write_voc_with('<bndbox>', '<part><name>ear</name><bndbox><xmin>1</xmin></bndbox></part><bndbox>'),
    'VOC, UTF-16': lambda r: (write_images(r), w.write_voc(r, change=lambda text: text.encode('utf-16'))),
    'VOC, Latin-1': lambda r: (write_images(r), w.write_voc(r, change=lambda text: f'<?xml version="1.0" encoding="ISO-8859-1"?><!--é-->{text}'.encode('latin-1'))),
    'CVAT': lambda r: (write_images(r / 'images'), w.write_cvat(r / 'annotations.xml')),
    'CVAT, rotated': lambda r: (write_images(r), w.write_cvat(r / 'a.xml', write_rotated_cvat_box)),
    'CVAT, polygons and tags': lambda r: (write_images(r), w.write_cvat(r / 'a.xml', lambda label, x, y, a, b: f'<tag label="x"/><polygon label="{CLASSES[label]}" points="{x},{y};{x + a},{y + 1};{x + 1},{y + b}"/>')),
    'CVAT, ellipses': lambda r: (write_images(r), w.write_cvat(r / 'a.xml', lambda label, x, y, a, b: f'<ellipse label="{CLASSES[label]}" cx="{x + a / 2}" cy="{y + b / 2}" rx="{b / 2}" ry="{a / 2}" rotation="90"/>')),
    'LabelMe': lambda r: (write_images(r), w.write_labelme(r)),
    'LabelMe, polygons and points': lambda r: (write_images(r / 'a'), w.write_labelme(r / 'b', lambda x, y, a, b: [dict(points=[[x, y], [x + a, y], [x, y + b]]), dict(shape_type='point', points=[[1, 1]])])),
    'Label Studio': lambda r: (write_images(r / 'images'), w.write_label_studio(r / 'project-3.json')),
    'Label Studio, local files': lambda r: (write_images(r / 'my set'), w.write_label_studio(r / 'a.json', '/data/local-files/?d=home/my%20set/{}.png')),
    'Label Studio, URLs': lambda r: (write_images(r), w.write_label_studio(r / 'a.json', 'https://example.com/b/{}.png?token=1')),
    'Label Studio, rotated': lambda r: (write_images(r), w.write_label_studio(r / 'a.json', box=lambda label, x, y, a, b: w.format_studio_box(label, x + a, y, b, a, rotation=90))),
    'Label Studio, several annotators': lambda r: (write_images(r), w.write_label_studio(r / 'a.json', change=add_annotators)),
    'COCO, one file': lambda r: (write_images(r / 'images'), write_file(r / 'annotations/instances_default.json', json.dumps(make_clean_document()))),
}  # fmt: skip

BOMB = '<!DOCTYPE a [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;&a;">]>'
REFUSED = {
    'pixels': (lambda r: write_yolo_set(r, row=lambda *own: ' '.join(map(str, own))), r'1.txt, line 1: .*pixels'),
    'a class beyond the names': (lambda r: write_yolo_set(r, yaml='names: [cat]'), '1.txt, line 2: its class 1'),
    'keypoints with flags': (lambda r: write_yolo_set(r, row=lambda *own: f'{w.format_yolo_row(*own)} .5 .5 2'), 'line 1.*kpt_shape'),
    'keypoints as pairs': (lambda r: write_yolo_set(r, row=lambda *own: '0 .8 .8 .1 .1 .79 .8 .82 .81'), 'line 1.*kpt_shape'),
    'no label files': (lambda r: write_yolo_set(r, labels='other/{}', yaml=f'train: images/train\n{NAMES}'), 'no label file'),
    'a split that is gone': (lambda r: write_yolo_set(r, yaml=f'train: images/day\n{NAMES}'), 'images/day is not in'),
    'a label without its image': (lambda r: (write_yolo_set(r), (r / 'images/train/2.png').unlink()), r'no image of their name: .*2.txt'),
    'names that expand': (lambda r: write_yolo_set(r, yaml='a: &a [x, x]\nnames: [*a, *a]'), 'no class name'),
    'broken YAML': (lambda r: write_yolo_set(r, yaml='names: [cat'), 'cannot be read as YAML'),
    'XML entities': (lambda r: (write_images(r), w.write_voc(r, change=lambda text: BOMB + text)), 'declares XML entities'),
    'cut XML': (lambda r: (write_images(r), w.write_voc(r), write_file(r / '2.xml', '<annotation><obj')), '2.xml: unclosed'),
    'a missing corner': (write_voc_with('<xmin>4</xmin>', ''), '1.xml, object 1: a coordinate is missing'),
    'another size': (write_voc_with('<width>64', '<width>32'), '1.png is 64x48, but its record says 32x48'),
    'an image that only another directory has': (
        lambda r: (write_images(r / 'a', (1, 2)), write_images(r / 'old', (3,)), w.write_voc(r / 'a')), 'no image of their name.*3.xml'
    ),
    'the same, in sibling directories': (
        lambda r: (write_images(r / 'photos', (1, 2)), write_images(r / 'old', (3,)), w.write_voc(r / 'marks')), 'no image of their name.*3.xml'
    ),
    'a damaged image': (lambda r: (write_images(r), w.write_voc(r), write_file(r / '2.png', 'x')), '2.png is unreadable'),
    'tracks': (lambda r: write_file(r / 'a.xml', '<annotations><track/></annotations>'), 'CVAT for images'),
    'missing images': (lambda r: (write_images(r, (1, 2)), w.write_cvat(r / 'a.xml')), '3.png is missing'),
    'two formats': (lambda r: (write_images(r), w.write_voc(r), w.write_labelme(r)), '--data-format voc or --data-format labelme'),
    'only images': (write_images, 'no labels in a known format'),
}  # fmt: skip


@pytest.mark.parametrize('layout', SPLIT)
def test_a_set_with_splits(tmp_path, layout):
    SPLIT[layout](tmp_path)
    before = sorted(tmp_path.rglob('*'))
    for path in [tmp_path, *tmp_path.glob('*.y*ml')]:
        splits = read_splits(path)
        assert (len(splits['train']), len(splits['val']), read_boxes(*splits.values())) == (2, 1, DRAWN)
    assert sorted(tmp_path.rglob('*')) == before


@pytest.mark.parametrize('layout', UNSPLIT)
def test_a_set_without(tmp_path, layout):
    UNSPLIT[layout](tmp_path)
    lone_files = [path for path in tmp_path.rglob('*') if path.suffix in ('.json', '.xml') and not path.stem.isdigit()]
    for path in [tmp_path, *lone_files]:
        assert read_boxes(read_splits(path)['val']) == DRAWN


@pytest.mark.parametrize('flaw', REFUSED)
def test_a_flaw_is_named(tmp_path, flaw):
    write, message = REFUSED[flaw]
    write(tmp_path)
    with pytest.raises(UserError, match=f'(?s){message}'):
        read_splits(tmp_path)


def test_the_four_flags_and_the_choice_of_format(tmp_path):
    (
        write_images(tmp_path / 'photos'),
        w.write_voc(tmp_path / 'xml'),
        w.write_yolo(tmp_path / 'txt'),
        w.write_cvat(tmp_path / 'cvat.xml'),
    )
    write_file(tmp_path / 'txt/classes.txt', 'cat\ndog')
    for labels in ('xml', 'txt', 'cvat.xml'):
        assert read_boxes(read_splits(val_ann=tmp_path / labels, val_images=tmp_path / 'photos')['val']) == DRAWN
    assert read_boxes(read_splits(tmp_path, format='voc')['val']) == DRAWN


def test_what_is_not_used_as_it_stands_is_counted(tmp_path):
    write_yolo_set(tmp_path, name='notes.md')
    write_images(tmp_path / 'images/train', (4,))
    train = read_splits(tmp_path)['train']
    assert (len(train), train.annotations.class_names.tolist()) == (3, ['0', '1'])
    assert train.annotations.notes.tolist() == [
        'images without a label file, taken as background: 1',
        'classes that go by their numbers, because no names were found: 2',
    ]
    write_file(tmp_path / 'data.yaml', 'names: [no, 007]')
    assert read_splits(tmp_path)['train'].annotations.class_names.tolist() == ['no', '007']


@pytest.mark.parametrize('backend', ['hotcoco', 'pycocotools'])
def test_a_difficult_object_is_neither_missed_nor_a_false_alarm(tmp_path, backend):
    import torch

    (
        write_images(tmp_path),
        w.write_voc(
            tmp_path, change=lambda text: text.replace('>0</difficult><bndbox><xmin>4', '>1</difficult><bndbox><xmin>4')
        ),
    )
    split = read_splits(tmp_path)['val']
    assert split.usable.all()
    for actual in (OBJECTS, OBJECTS[1:]):
        metric = CheckedCocoMetric(str(split.path), backend=backend)
        metric.dataset_meta = {'classes': CLASSES}
        for image_id in (1, 2, 3):
            rows = torch.tensor(
                [[x, y, x + a, y + b, label - 1] for image, label, (x, y, a, b) in actual if image == image_id]
            )
            instances = dict(bboxes=rows[:, :4], labels=rows[:, 4], scores=torch.full([len(rows)], 1 / image_id))
            metric.process({}, [dict(img_id=image_id, ori_shape=(48, 64), pred_instances=instances)])
        assert metric.evaluate(3)['coco/bbox_mAP'] == pytest.approx(1)


def test_labels_are_parsed_again_only_when_they_change(tmp_path, monkeypatch):
    write_images(tmp_path), w.write_voc(tmp_path)
    read_splits(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(voc_format, 'read_xml', None)
        assert read_boxes(read_splits(tmp_path)['val']) == DRAWN
    w.write_voc(tmp_path, change=lambda text: text.replace('cat', 'fox'))
    assert 'fox' in read_splits(tmp_path)['val'].annotations.class_names.tolist()


def test_several_sets_are_united_by_class_name(tmp_path):
    write_yolo_set(
        tmp_path / 'a', yaml='names: [dog, cat, fox]', row=lambda label, *box: w.format_yolo_row(1 - label, *box)
    )
    write_coco_set(tmp_path / 'b', '{}.json', '{}')
    splits = read_splits(tmp_path / 'a', tmp_path / 'b')
    assert read_boxes(*splits.values()) == sorted(DRAWN * 2)
    assert splits['val'].annotations.class_names.tolist() == ['dog', 'cat', 'fox']


def test_a_split_that_is_made_has_each_class_on_both_sides_and_no_copy_across(tmp_path):
    random, root = np.random.default_rng(0), tmp_path / 'set'
    for number in range(40):
        pixels = random.integers(0, 255, (8, 8, 3), np.uint8)
        for name in (f'{number}', f'copy of {number}'):
            write_file(root / f'{name}.txt', f'{max(number - 34, 0) // 2} .5 .5 .5 .5')
            Image.fromarray(pixels).save(root / f'{name}.png')

    def names(directory):
        splits = open_data(NamedData((directory,))).splits
        return {side: read_split(*splits[side]) for side in splits}

    train, val = names(root).values()
    assert (len(train), len(val)) == (64, 16)
    assert set(train.annotations.classes) == set(val.annotations.classes) == {0, 1, 2}
    assert {name.split()[-1] for name in train.files.paths.tolist()}.isdisjoint(
        name.split()[-1] for name in val.files.paths.tolist()
    )
    assert names(shutil.copytree(root, tmp_path / 'moved'))['val'].files.paths.tolist() == val.files.paths.tolist()


def test_a_split_of_a_coco_file_keeps_its_ids_masks_and_rotation(tmp_path):
    sample = Sample(tmp_path)
    sample.each('annotations', segmentation=[[1, 1, 5, 1, 5, 5]], category_id=7)
    sample.document['categories'] = [{'id': 7, 'name': 'cat'}]
    sample.dataset(('cat',))
    train = read_split(*open_data(NamedData((tmp_path,))).splits['train']).annotations
    assert (train.class_ids.tolist(), train.segmentations[0]) == ([7], [[1, 1, 5, 1, 5, 5]])


WRITERS = {
    '1.txt': lambda r: (w.write_yolo(r), write_file(r / 'data.yaml', NAMES)),
    'data.yaml': lambda r: (
        w.write_yolo(r),
        write_file(r / 'data.yaml', f'path: a\ntrain: .\nkpt_shape: [2, 3]\n{NAMES}'),
    ),
    '1.xml': w.write_voc,
    'cvat.xml': lambda r: w.write_cvat(r / 'cvat.xml'),
    '1.json': w.write_labelme,
    'studio.json': lambda r: w.write_label_studio(r / 'studio.json'),
}
SPLICES = [
    b'',
    b'null',
    b'[]',
    b'{}',
    b'"',
    b'-',
    b'1e999',
    b'nan',
    b'\xff',
    b'\x00',
    b'<',
    b'\n',
    b'9' * 30,
    b': ',
    b'.',
]


@pytest.mark.parametrize('name', WRITERS)
@settings(max_examples=60)
@given(st.lists(st.tuples(st.floats(0, 1), st.integers(0, 12), st.sampled_from(SPLICES)), min_size=1, max_size=3))
def test_a_garbled_file_is_read_or_refused_and_never_crashes(name, edits):
    with tempfile.TemporaryDirectory() as directory:
        write_images(root := Path(directory)), WRITERS[name](root)
        content = (root / name).read_bytes()
        for index, length, splice in edits:
            start = int(index * len(content))
            content = content[:start] + splice + content[start + length :]
        write_file(root / name, content)
        with suppress(UserError):
            assert all(np.isfinite(split.annotations.boxes).all() for split in read_splits(root).values())
