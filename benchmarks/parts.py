"""The parts that we rewrote, each beside the stock or written-out form."""

from pathlib import Path
from typing import Any

import numpy as np
import orjson
import torch
import torch.nn.functional as F
from mmengine.structures import InstanceData

from benchmarks import inputs
from benchmarks.measuring import DEVICE, Measurement, measure
from dsanet_mmdet.layers.attention_kernel import attend
from dsanet_mmdet.layers.pyramid_pooling import pyramid_pool
from dsanet_mmdet.runtime.devices import DTYPES

HEIGHT, WIDTH = 608, 800


def _make_loss_step(ours: bool, boxes: int, batch: int) -> Any:
    """Targets, loss and its backward pass, in fp32, from a head's outputs."""
    cfg = inputs.load_stock_config().model
    head = inputs.build(
        {**cfg.bbox_head, 'type': 'FastRetinaHead' if ours else 'RetinaHead', 'train_cfg': cfg.train_cfg}
    )
    random = np.random.default_rng(0)
    sizes = [(-(-HEIGHT // 2**level), -(-WIDTH // 2**level)) for level in range(3, 8)]
    maps = [
        [(torch.randn(batch, *size, 9 * values, device=DEVICE) + shift).permute(0, 3, 1, 2) for size in sizes]
        for values, shift in ((80, -4.6), (4, 0))
    ]
    leaves = [level.requires_grad_() for levels in maps for level in levels]
    truths = []
    for _ in range(batch):
        corner, size = torch.from_numpy(inputs.sample_boxes(random, boxes, WIDTH, HEIGHT)).float().chunk(2, dim=1)
        labels = torch.from_numpy(random.integers(0, 80, boxes))
        truths.append(InstanceData(bboxes=torch.cat([corner, corner + size], 1), labels=labels).to(DEVICE))
    metas = [dict(img_shape=(HEIGHT, WIDTH), pad_shape=(HEIGHT, WIDTH))] * batch

    def step() -> None:
        losses = head.loss_by_feat(*maps, truths, metas).values()
        terms = [term for loss in losses for term in (loss if isinstance(loss, list) else [loss])]
        torch.autograd.grad(terms, leaves)

    return step


def measure_targets_and_loss(ours: bool, boxes: int) -> Measurement:
    return measure(_make_loss_step(ours, boxes, batch=2), repeats=3 if boxes > 100 and not ours else 9)


def measure_attention(ours: bool, training: bool, precision: str, positions: int = 9728) -> Measurement:
    """By default P3 of one 608×1024 image."""
    if positions > 300:
        measure_attention(
            ours, training, precision, positions=300
        )  # Loads the kernels, whose code is not working memory.
    shapes = ((1, positions, width) for width in (32, 32, 256))
    query, key, value = (torch.randn(s, device=DEVICE, dtype=DTYPES[precision], requires_grad=training) for s in shapes)

    def step() -> None:
        output = attend(query, key, value, 1 / 16) if ours else (query / 16 @ key.mT).softmax(-1) @ value
        if training:
            torch.autograd.grad(output, (query, key, value), value.detach())

    return measure(step)


def measure_pooling(ours: bool, channels_last: bool) -> Measurement:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    x = torch.randn(2, 256, 150, 250, device=DEVICE).contiguous(memory_format=layout).requires_grad_()

    def step() -> None:
        levels = pyramid_pool(x, (4, 2, 1)) if ours else [F.adaptive_avg_pool2d(x, size) for size in (4, 2, 1)]
        torch.autograd.grad(torch.cat([level.flatten(1) for level in levels], 1).square().sum(), x)

    return measure(step, repeats=9)


def measure_evaluation(ours: bool, scratch: Path, images: int = 5000) -> Measurement:
    """From 100 predictions an image to the figures. The ground truth has 7 boxes an image, and is read beforehand."""
    from mmdet.evaluation import CocoMetric

    from dsanet_mmdet.evaluation.metric import CheckedCocoMetric

    random = np.random.default_rng(0)
    samples = []
    annotations: list[dict] = []
    for image in range(images):
        boxes, labels = inputs.sample_boxes(random, 7, 640, 480), random.integers(0, 80, 7)
        for box, label in zip(boxes.tolist(), labels.tolist(), strict=True):
            record = {'image_id': image, 'category_id': label + 1, 'bbox': box, 'area': box[2] * box[3], 'iscrowd': 0}
            annotations.append({'id': len(annotations) + 1, **record})
        near = random.integers(0, 7, 100)
        actual = boxes[near] * random.normal(1, 0.1, (100, 4))
        predictions = {
            'bboxes': torch.from_numpy(np.concatenate([actual[:, :2], actual[:, :2] + actual[:, 2:]], 1)).float(),
            'scores': torch.rand(100),
            'labels': torch.from_numpy(np.where(random.random(100) < 0.85, labels[near], random.integers(0, 80, 100))),
        }
        samples.append({'img_id': image, 'ori_shape': (480, 640), 'pred_instances': predictions})
    records = [{'id': image, 'file_name': f'{image}.jpg', 'width': 640, 'height': 480} for image in range(images)]
    document = {'images': records, 'annotations': annotations, 'categories': inputs.list_coco_categories()}
    (scratch / 'truth.json').write_bytes(orjson.dumps(document))
    metric = (CheckedCocoMetric if ours else CocoMetric)(ann_file=str(scratch / 'truth.json'))
    metric.dataset_meta = {'classes': [category['name'] for category in inputs.list_coco_categories()]}

    def step() -> None:
        metric.process({}, samples)
        metric.evaluate(images)

    return measure(step, repeats=3 if ours else 1, warm_up=0)
