"""Find objects in images, directories and video."""

import argparse
from pathlib import Path

from dsanet_mmdet.cli import options

FORMATS = ('coco', 'yolo', 'voc', 'cvat', 'label-studio', 'csv')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add('checkpoint', metavar='MODEL', help=options.MODEL_HELP)
    add('inputs', nargs='+', type=Path, metavar='INPUT')
    add('--out', type=Path, required=True, metavar='DIR', help='for predictions.json and pictures/')
    add('--score-thr', type=float, metavar='T', help="default: each class's best in validation")
    add('--batch-size', type=options.parse_positive_int, metavar='N')
    add('--format', choices=FORMATS, help='also write pre-labels for that tool, or tables for a spreadsheet')
    add('--no-pictures', action='store_true', help='draw no pictures')
    add('--attention', action='store_true', help='also draw where each branch looks from the best detection')
    add('--detection', type=options.parse_positive_int, metavar='N', help='draw that from the Nth best detection')
    add('--point', type=float, nargs=2, metavar=('X', 'Y'), help='draw that from this pixel')
    options.add_config_flag(parser)
    options.add_size_flags(parser)
    options.add_precision_flag(parser)


def run(args: argparse.Namespace) -> int:
    from dsanet_mmdet.inference.detector import Detector
    from dsanet_mmdet.inference.predict import AttentionRequest, predict
    from dsanet_mmdet.runtime.process import tune_process

    tune_process()
    sizes = {name: getattr(args, name) for name in ('batch_size', 'image_size', 'tile', 'max_detections')}
    detector = Detector(args.checkpoint, args.score_thr, args.precision or 'auto', config=args.model_config, **sizes)
    print(f'Predicting with {detector.checkpoint}')
    wants_attention = args.attention or args.detection or args.point
    attention = AttentionRequest(args.detection or 1, args.point) if wants_attention else None
    unreadable = predict(detector, args.inputs, args.out, not args.no_pictures, attention, args.format)
    return 1 if unreadable else 0
