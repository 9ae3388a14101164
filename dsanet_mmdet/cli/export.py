"""Write a model as a directory to share, or as an ONNX file with decoding and NMS inside."""

import argparse
from pathlib import Path

from dsanet_mmdet.cli import options
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.files import refuse_unless_ours

OTHER_FORMATS = ('.pt', '.pth', '.bin', '.safetensors', '.engine', '.trt', '.tflite', '.xml', '.zip', '.mlpackage')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'checkpoint', metavar='MODEL', help="a checkpoint, a run or shared directory, or a name from mmdet's zoo"
    )
    parser.add_argument('--out', type=Path, required=True, metavar='DIR|FILE.onnx')
    parser.add_argument('--int8', action='store_true', help="quantise it, on the run's data or on that named here")
    options.add_config_flag(parser)
    options.add_size_flags(parser)
    options.add_data_flags(parser)


def run(args: argparse.Namespace) -> None:
    if args.out.suffix.lower() == '.onnx':
        refuse_unless_ours(args.out, '--out')
        from dsanet_mmdet.inference.export import export

        return export(args.checkpoint, args.model_config, args.out, options.build_flags(args), args.int8)
    if args.int8 or args.out.suffix.lower() in OTHER_FORMATS:
        raise UserError(f'--out must end in .onnx{"" if args.int8 else ", or be a directory"}, got {args.out}.')
    from dsanet_mmdet.inference.sharing import export_directory

    return export_directory(args.checkpoint, args.model_config, args.out, options.build_flags(args))
