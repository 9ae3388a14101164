"""Images and weights for the benchmarks, made without a network."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.registry import init_default_scope
from PIL import Image
from torch import nn

COCO_SIZES = ((640, 480), (640, 427), (480, 640), (640, 480), (500, 375), (640, 426), (427, 640), (640, 480))
CANDIDATES_PER_IMAGE = 3000  # (anchor, class) pairs above score_thr. An untrained head has none.


def load_stock_config(name: str = 'retinanet/retinanet_r50_fpn_1x_coco.py') -> Config:
    import mmdet

    return Config.fromfile(Path(mmdet.__file__).parent / '.mim' / 'configs' / name)


def sample_boxes(random: np.random.Generator, count: int, width: int, height: int) -> np.ndarray:
    """(count, 4) as x, y, width, height, with sides spread evenly in the logarithm as COCO's roughly are."""
    sizes = np.exp(random.uniform(np.log(0.02), np.log(0.7), (count, 1)) + random.uniform(-0.3, 0.3, (count, 2)))
    return np.concatenate([random.random((count, 2)) * (1 - sizes), sizes], axis=1) * [width, height, width, height]


def list_coco_categories() -> list[dict]:
    from mmdet.datasets import CocoDataset

    return [{'id': label + 1, 'name': name} for label, name in enumerate(CocoDataset.METAINFO['classes'])]


def write_photos(directory: Path, count: int, class_count: int = 80) -> None:
    """Noise in JPEGs of COCO's sizes, with 7 rectangular objects each."""
    random = np.random.default_rng(0)
    (directory / 'annotations').mkdir(parents=True)
    for split in ('train2017', 'val2017'):
        (directory / split).mkdir()
        images = []
        annotations: list[dict] = []
        for index in range(count):
            width, height = COCO_SIZES[index % len(COCO_SIZES)]
            pixels = random.integers(0, 256, (height // 4, width // 4, 3), np.uint8)
            Image.fromarray(pixels).resize((width, height)).save(directory / split / f'{index}.jpg', quality=90)
            images.append({'id': index, 'file_name': f'{index}.jpg', 'width': width, 'height': height})
            for x, y, w, h in sample_boxes(random, 7, width, height).tolist():
                record = {'image_id': index, 'category_id': int(random.integers(1, class_count + 1)), 'iscrowd': 0}
                shape = {
                    'bbox': [x, y, w, h],
                    'area': w * h,
                    'segmentation': [[x, y, x + w, y, x + w, y + h, x, y + h]],
                }
                annotations.append({'id': len(annotations) + 1, **shape, **record})
        document = {'images': images, 'annotations': annotations, 'categories': list_coco_categories()[:class_count]}
        (directory / 'annotations' / f'instances_{split}.json').write_text(json.dumps(document))


def build(model_cfg: Any) -> Any:
    from mmdet.registry import MODELS

    init_default_scope('mmdet')
    return MODELS.build(model_cfg)


@torch.no_grad()
def write_weights(model_cfg: Any, photo: Path, path: Path) -> None:
    """Random weights whose class scores give as many candidates as a trained detector's.

    Each tensor is seeded by its name, so the peer and we have the same weights wherever we have the same layers.
    """
    model = build(model_cfg).eval()
    for name, layer in model.named_modules():
        torch.manual_seed(sum(ord(letter) * index for index, letter in enumerate(name.replace('.fpn.', '.'), 1)))
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
            if layer.bias is not None:
                layer.bias.zero_()
        if name.endswith('bn3') or (name.endswith('bn2') and model_cfg.backbone.depth < 50):
            layer.weight.fill_(0.2)
    pixels = torch.from_numpy(np.array(Image.open(photo).convert('RGB').resize((800, 608)))).permute(2, 0, 1)
    class_maps, box_maps = model((pixels[None] - 115.0) / 58)[:2]
    logits, deltas = (torch.cat([level.flatten() for level in maps]) for maps in (class_maps, box_maps))
    head = model.bbox_head
    head.retina_reg.weight.mul_(0.2 / deltas.std())
    head.retina_cls.weight.div_(logits.std())
    head.retina_cls.bias.fill_(math.log(0.05 / 0.95) - logits.topk(CANDIDATES_PER_IMAGE).values[-1] / logits.std())
    torch.save({'state_dict': model.state_dict()}, path)
