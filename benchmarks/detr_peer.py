"""Fine-tunes DETR through `transformers` for some minutes, and prints its AP. Needs `pip install transformers timm`.

python -m benchmarks.detr_peer DATA --minutes 5
"""

import argparse
import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import DetrForObjectDetection, DetrImageProcessor

from dsanet_mmdet.cli.options import parse_image_size
from dsanet_mmdet.data.images import read_image
from dsanet_mmdet.data.reader import Split, map_labels_by_name, read_split
from dsanet_mmdet.data.sets import open_data
from dsanet_mmdet.data.splits import NamedData
from dsanet_mmdet.evaluation.metric import CheckedCocoMetric
from dsanet_mmdet.runtime.devices import DTYPES, resolve_precision, select_device
from dsanet_mmdet.runtime.process import tune_process

NAME, BATCH, WARMUP_STEPS = 'facebook/detr-resnet-50', 4, 10
DEVICE = select_device()


def build_detr(classes: list[str]) -> Any:
    """Classes that COCO has keep their predictors, and so does "no object"."""
    model = DetrForObjectDetection.from_pretrained(NAME, use_kernels=False)
    old, new = model.class_labels_classifier, torch.nn.Linear(256, len(classes) + 1).requires_grad_(False)
    rows = {label: model.config.label2id[name] for label, name in enumerate(classes) if name in model.config.label2id}
    for label, row in {**rows, -1: -1}.items():
        new.weight[label], new.bias[label] = old.weight[row].detach(), old.bias[row].detach()
    model.class_labels_classifier = new.requires_grad_()
    model.config.id2label = dict(enumerate(classes))
    return model.to(DEVICE, memory_format=torch.channels_last)


def forward(model: Any, inputs: Any) -> Any:
    precision = resolve_precision('auto', DEVICE)
    with torch.autocast(DEVICE, DTYPES[precision], enabled=precision == 'bf16'):
        outputs = model(inputs['pixel_values'].to(DEVICE), inputs['pixel_mask'].to(DEVICE), output_hidden_states=False)
    embeddings = outputs.last_hidden_state.float()  # Boxes are decoded in fp32, as ours are.
    outputs.logits, outputs.pred_boxes = (
        model.class_labels_classifier(embeddings),
        model.bbox_predictor(embeddings).sigmoid(),
    )
    return outputs


def train(model: Any, processor: Any, split: Split, classes: list[str], minutes: float, rate: float) -> None:
    factors = {'backbone': 0.1, 'class_labels_classifier': 10, '': 1}
    groups: dict[float, list] = {factor: [] for factor in factors.values()}
    for name, weight in model.named_parameters():
        groups[next(factor for part, factor in factors.items() if part in name)].append(weight)
    optimizer = torch.optim.AdamW([{'params': own} for own in groups.values()], weight_decay=1e-4, fused=True)
    draws, labels, start, step = (
        np.random.default_rng(0),
        map_labels_by_name(split.annotations, classes),
        time.monotonic(),
        0,
    )
    order: list[int] = []
    while (progress := (time.monotonic() - start) / 60 / minutes) < 1:
        order = order if len(order) >= BATCH else draws.permutation(len(split)).tolist()
        samples = [_read_sample(split, order.pop(), labels, draws.random() < 0.5) for _ in range(BATCH)]
        inputs = processor([image for image, _ in samples], [notes for _, notes in samples], return_tensors='pt')
        outputs, targets = forward(model.train(), inputs), [own.to(DEVICE) for own in inputs['labels']]
        model.loss_function(outputs.logits, targets, DEVICE, outputs.pred_boxes, model.config)[0].backward()
        step += 1
        for group, factor in zip(optimizer.param_groups, groups, strict=True):
            group['lr'] = rate * factor * min(step / WARMUP_STEPS, 1) * (1 + math.cos(math.pi * progress)) / 2
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    print(f'{step} steps')


@torch.no_grad()
def test(model: Any, processor: Any, split: Split, classes: list[str]) -> dict:
    metric = CheckedCocoMetric(str(split.path))
    metric.dataset_meta = {'classes': classes}
    for row in range(len(split)):
        outputs = forward(model.eval(), processor(image := _read_rgb(split, row), return_tensors='pt'))
        (actual,) = processor.post_process_object_detection(outputs, 0, [image.shape[:2]])
        actual['bboxes'] = actual['boxes']
        metric.process(
            {}, [dict(img_id=split.annotations.image_ids[row], ori_shape=image.shape[:2], pred_instances=actual)]
        )
    return metric.evaluate(len(split))


def _read_rgb(split: Split, row: int, mirrored: bool = False) -> np.ndarray:
    return np.ascontiguousarray(
        read_image(split.get_image_path(row), split.files.upright[row])[:, :: 1 - 2 * mirrored, ::-1]
    )


def _read_sample(split: Split, row: int, labels: np.ndarray, mirrored: bool) -> tuple[np.ndarray, dict]:
    image, own = _read_rgb(split, row, mirrored), split.usable & (split.annotations.images == row)
    records = []
    for (x1, y1, x2, y2), label in zip(split.corners[own].tolist(), labels[own].tolist(), strict=True):
        box = [image.shape[1] - x2 if mirrored else x1, y1, x2 - x1, y2 - y1]
        records.append({'bbox': box, 'category_id': label, 'area': box[2] * box[3]})
    return image, {'image_id': row, 'annotations': records}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('data', type=Path)
    parser.add_argument('--minutes', type=float, required=True)
    parser.add_argument('--image-size', type=parse_image_size, default=(512, 384), metavar='WxH')
    parser.add_argument('--lr', type=float, default=1e-4)
    args = parser.parse_args()
    tune_process()
    torch.manual_seed(0)
    splits = {name: read_split(*paths) for name, paths in open_data(NamedData((args.data.absolute(),))).splits.items()}
    classes = splits['train'].annotations.class_names.tolist()
    size = dict(zip(('longest_edge', 'shortest_edge'), args.image_size, strict=True))
    model, processor = build_detr(classes), DetrImageProcessor.from_pretrained(NAME, size=size)
    train(model, processor, splits['train'], classes, args.minutes, args.lr)
    print(*(f'{name}: {value:.4f}' for name, value in test(model, processor, splits['val'], classes).items()), sep='  ')


if __name__ == '__main__':
    main()
