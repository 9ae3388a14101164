"""Short runs that show whether models learn: stock detectors with and without our parts, and the classifiers.

    python -m benchmarks.learning detectors DIR      (a small COCO-format set)
    python -m benchmarks.learning classifiers DIR    (class directories)

Finished runs are not repeated, so the command can be stopped and started again.
"""

import argparse
import sys
from pathlib import Path

from mmengine.config import Config

from dsanet_mmdet.cli import main as dsanet
from dsanet_mmdet.cli.failures import hide_upstream_deprecations
from dsanet_mmdet.nested import iter_sections
from dsanet_mmdet.runs.config_files import load_config

DETECTORS = {
    'fcos-dsa_r50_fpn_1x_coco': 'FCOS',
    'atss-dsa_r50_fpn_1x_coco': 'ATSS',
    'faster-rcnn-dsa_spa-r50_fpn_1x_coco': 'FasterRCNN',
}
CLASSIFIERS = ('spa-c_preact-r18', 'spa-a_vgg16', 'spa-c_mobilenet-v2', 'spa-c_resnext29', 'spa-c_densenet')


def build_small_detector(name: str, with_our_parts: bool) -> Config:
    """The detector's model at the size of the stock fine-tuning config, on that config's recipe."""
    cfg, model = load_config('retinanet_r18_fpn_stock-finetune', {'fit_to_data': None}), load_config(name).model
    model.backbone.update(depth=18, init_cfg=cfg.model.backbone.init_cfg)
    model.neck.fpn.update(in_channels=[64, 128, 256, 512], out_channels=128)
    for section in iter_sections([model.get(part) for part in ('bbox_head', 'rpn_head', 'roi_head')]):
        section.update({key: 128 for key, width in section.items() if key.endswith('channels') and width == 256})
    if 'roi_head' in model:  # RoIAlign is slow on a CPU.
        model.train_cfg.rcnn.sampler.num, model.test_cfg.rpn.max_per_img = 64, 200
        model.roi_head.bbox_head.fc_out_channels = 256
    if not with_our_parts:
        model.backbone.pop('variant', None)
        model.backbone.type, model.neck, model.type = 'ResNet', model.neck.fpn, DETECTORS[name]
    cfg.model = model
    return cfg


def compare(configs: dict[str, Config], directory: Path, *flags: str) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for name, cfg in configs.items():
        cfg.train_cfg.val_interval = 10**6  # Only at the end
        cfg.default_hooks.checkpoint.max_keep_ckpts = 1
        cfg.dump(directory / f'{name}.py')
    if status := dsanet(
        ['compare', *(f'{directory / name}.py' for name in configs), f'--work-dir={directory}', *flags]
    ):
        sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument('kind', choices=('detectors', 'classifiers'))
    parser.add_argument('data', type=Path)
    parser.add_argument('--epochs', default='4')
    parser.add_argument('--seeds', default='1')
    parser.add_argument('--work-dir', type=Path, default=Path('work_dirs/learning'))
    args = parser.parse_args()
    hide_upstream_deprecations()
    directory = args.work_dir / f'{args.data.name}_{args.epochs}'
    flags = [f'--{name}={getattr(args, name)}' for name in ('data', 'epochs', 'seeds')]
    if args.kind == 'detectors':
        for name, stock in DETECTORS.items():
            compare(
                {stock: build_small_detector(name, False), name: build_small_detector(name, True)},
                directory / stock,
                *flags,
            )
    else:
        compare({name: load_config(f'{name}_cifar100') for name in CLASSIFIERS}, directory, *flags, '--batch-size=64')


if __name__ == '__main__':
    main()
