import json

import numpy as np
import pytest
import torch
from pycocotools import mask as mask_api
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from dsanet_mmdet.errors import UserError
from dsanet_mmdet.evaluation.metric import CheckedCocoMetric

CLASSES, IDS, SHAPE = ('a', 'b', 'unused'), (5, 2, 9), (200, 240)
NAMES = [f'mAP{suffix}' for suffix in ('', '_50', '_75', '_s', '_m', '_l')]
NAMES += [f'AR{suffix}' for suffix in ('@1', '@10', '@100', '_s@100', '_m@100', '_l@100')]


def sample_case(seed, path, with_masks=False):
    """Ground truth with crowds and empty images, and detections near it whose scores tie."""
    random = np.random.default_rng(seed)
    images, annotations, samples = [], [], []
    for image_id in random.permutation(12).tolist():
        images.append({'id': image_id, 'file_name': '-', 'height': SHAPE[0], 'width': SHAPE[1]})
        boxes = np.hstack([random.integers(0, 60, (6, 2)), random.integers(5, 140, (6, 1)).repeat(2, 1)])
        labels = random.integers(0, 2, 6)
        for (x, y, w, h), label in list(zip(boxes.tolist(), labels.tolist(), strict=True))[: random.integers(7)]:
            record = dict(image_id=image_id, category_id=IDS[label], bbox=[x, y, w, h], area=w * h * 0.8)
            record |= dict(iscrowd=int(random.random() < 0.15), segmentation=[[x, y, x + w, y, x + w, y + h, x, y + h]])
            annotations.append({'id': len(annotations) + 1, **record})
        near = random.integers(0, 6, random.choice([0, 8, 8 if with_masks else 250]))
        corners = np.hstack([boxes[near, :2], boxes[near, :2] + boxes[near, 2:]]) + random.uniform(0, 4, (len(near), 4))
        actual = dict(bboxes=corners.astype(np.float32), scores=random.random(len(near)).round(1), labels=labels[near])
        if with_masks:
            actual['masks'] = np.zeros((len(near), *SHAPE), bool)
            for mask, (x1, y1, x2, y2) in zip(actual['masks'], corners.astype(int), strict=True):
                mask[y1:y2, x1 : x2 - 1] = True
        instances = {name: torch.from_numpy(values) for name, values in actual.items()}
        samples.append({'img_id': image_id, 'ori_shape': SHAPE, 'pred_instances': instances})
    categories = [{'id': id, 'name': name} for id, name in zip(IDS, CLASSES, strict=True)]
    path.write_text(json.dumps({'images': images, 'annotations': annotations, 'categories': categories}))
    return samples


def evaluate_ours(path, samples, **options):
    metric = CheckedCocoMetric(str(path), **options)
    metric.dataset_meta = {'classes': CLASSES}
    metric.process({}, samples)
    return metric.evaluate(len(samples))


def evaluate_reference(path, samples, kind):
    results = []
    for sample in samples:
        actual = sample['pred_instances']
        for row, (x1, y1, x2, y2) in enumerate(actual['bboxes'].tolist()):
            record = dict(
                image_id=sample['img_id'], category_id=IDS[actual['labels'][row]], score=actual['scores'][row].item()
            )
            if kind == 'segm':
                record['segmentation'] = mask_api.encode(np.asfortranarray(actual['masks'][row].numpy()))
            else:
                record['bbox'] = [x1, y1, x2 - x1, y2 - y1]
            results.append(record)
    truth = COCO(path)
    evaluator = COCOeval(truth, truth.loadRes(results), kind)
    evaluator.params.imgIds = [sample['img_id'] for sample in samples]
    evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()
    figures = {f'coco/{kind}_{name}': value for name, value in zip(NAMES, evaluator.stats, strict=True)}
    for name, id in zip(CLASSES, IDS, strict=True):
        figures[f'coco/{name}_precision'] = evaluator.eval['precision'][:, :, sorted(IDS).index(id), 0, -1].mean()
    return figures


@pytest.mark.parametrize('backend', ['hotcoco', 'pycocotools'])
@pytest.mark.parametrize(('seed', 'kind'), [*((seed, 'bbox') for seed in range(6)), (6, 'segm'), (7, 'segm')])
def test_all_figures_equal_pycocotools(tmp_path, seed, kind, backend):
    samples = sample_case(seed, path := tmp_path / 'truth.json', with_masks=kind == 'segm')
    samples = samples[: None if seed else 9]  # Once on a subset of the images
    expected = evaluate_reference(path, samples, kind)
    assert expected[f'coco/{kind}_mAP'] > 0.01
    assert evaluate_ours(path, samples, metric=kind, backend=backend, classwise=True) == pytest.approx(
        expected, abs=1e-12
    )


@pytest.mark.parametrize('backend', ['hotcoco', 'pycocotools'])
@pytest.mark.parametrize('kind', ['bbox', 'segm'])
def test_no_detections_score_0_under_the_usual_keys(tmp_path, kind, backend):
    samples = sample_case(0, path := tmp_path / 'truth.json', with_masks=True)
    for sample in samples:
        sample['pred_instances'] = {name: values[:0] for name, values in sample['pred_instances'].items()}
    assert evaluate_ours(path, samples, metric=kind, backend=backend) == {f'coco/{kind}_{name}': 0 for name in NAMES}


@pytest.mark.parametrize('change', [{'img_id': 99}, {'ori_shape': (10, 10)}])
def test_ground_truth_for_other_images_is_refused(tmp_path, change):
    samples = sample_case(0, path := tmp_path / 'truth.json')
    with pytest.raises(UserError, match='same ann_file as the dataset'):
        evaluate_ours(path, [{**samples[0], **change}])


@pytest.mark.parametrize('backend', ['hotcoco', 'pycocotools'])
def test_ap_is_at_the_greatest_limit(tmp_path, backend):
    corners = torch.tensor([[x, y, x + 9, y + 9] for x in range(0, 200, 10) for y in range(0, 130, 10)]).float()
    boxes = [dict(image_id=1, category_id=1, bbox=[x, y, 9, 9]) for x, y, *_ in corners.tolist()]
    document = dict(images=[dict(id=1, file_name='-')], categories=[dict(id=1, name='a')], annotations=boxes)
    (path := tmp_path / 'truth.json').write_text(json.dumps(document))
    actual = dict(bboxes=corners, scores=torch.rand(260), labels=torch.zeros(260, dtype=torch.long))
    samples = [dict(img_id=1, ori_shape=SHAPE, pred_instances=actual)]
    figures = evaluate_ours(path, samples, proposal_nums=(1, 10, 100, 400), backend=backend)
    assert (figures['coco/bbox_mAP'], figures['coco/bbox_AR@100']) == pytest.approx((1, 100 / 260))


def test_two_sets_whose_ids_overlap_score_as_their_union(tmp_path):
    files = [tmp_path / 'a.json', tmp_path / 'b.json']
    samples = [
        {**sample, 'ann_file': str(file), 'img_path': f'{file}/{sample["img_id"]}'}
        for seed, file in enumerate(files)
        for sample in sample_case(seed, file)
    ]
    union, second = (json.loads(file.read_text()) for file in files)
    union['images'] += [{**image, 'id': image['id'] + 100} for image in second['images']]
    union['annotations'] += [
        {**box, 'id': box['id'] + 999, 'image_id': box['image_id'] + 100} for box in second['annotations']
    ]
    (tmp_path / 'union.json').write_text(json.dumps(union))
    apart = [{**sample, 'img_id': sample['img_id'] + 100 * (index >= 12)} for index, sample in enumerate(samples)]
    metric = CheckedCocoMetric(list(map(str, files)), classwise=True)
    metric.dataset_meta = {'classes': CLASSES}
    metric.process({}, samples)
    assert metric.evaluate(24) == pytest.approx(evaluate_reference(tmp_path / 'union.json', apart, 'bbox'))
    with pytest.raises(UserError, match='both have the id'):
        evaluate_ours(files[0], samples)
