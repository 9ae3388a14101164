"""Runs the benchmarks on the GPU if there is one, and prints Markdown tables. Linux only."""

import argparse
import os
import platform
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from benchmarks import end_to_end, inputs, operators, parts, predicting, reading, reporting
from benchmarks.end_to_end import Job
from benchmarks.measuring import DEVICE, Measurement, format_median_and_range, measure, print_table, run_in_subprocess
from benchmarks.profiling import format_profile
from dsanet_mmdet.runtime.devices import DTYPES, resolve_precision

OURS = 'dsanet-conf_r50_fpn_1x_coco'
OTHERS = ('retinanet_r50_fpn_1x_coco', 'dsanet-conf_spa-r50_fpn_1x_coco', 'ablations/dsanet_r50_fpn_full-p3_1x_coco')
PRECISION = resolve_precision('auto', DEVICE)


def run(job: Job) -> Measurement:
    if not end_to_end.get_weights_path(job).exists():
        run_in_subprocess(end_to_end.prepare_weights, job)
    return run_in_subprocess(end_to_end.run, job)


def compare(title: str, base: Job, contenders: tuple[str, ...] = ('tuned', OURS)) -> None:
    """The contenders take turns, and each ratio is of two runs in one round."""
    runs: dict[str, list[Measurement]] = {name: [] for name in contenders}
    for turn in range(base.rounds):
        for name in contenders[:: -1 if turn % 2 else 1]:
            runs[name].append(run(replace(base, contender=name)))
    rows = [
        [name, *_format_comparison(runs[contenders[0]], own, base.batch), f'{max(one.mebibytes for one in own):,.0f}']
        for name, own in runs.items()
    ]
    print_table(
        f'{title}, batch {base.batch}, {base.precision}', ['Model', 'Images/s', f'× {contenders[0]}', 'Peak MiB'], rows
    )
    for name, measurements in runs.items():
        if profile := measurements[-1].profile:
            print(f'\nProfile of {name}: {format_profile(profile)}', flush=True)


def _format_comparison(peer: list[Measurement], own: list[Measurement], images: int) -> list[str]:
    ratios = [reference.seconds / ours.seconds for reference, ours in zip(peer, own, strict=True)]
    return [f'{images / statistics.median(one.seconds for one in own):.2f}', format_median_and_range(ratios)]


def _list_inference_jobs(base: Job) -> list[Job]:
    return [
        replace(base, task='test', batch=1, steps=2 * base.steps + 1),
        replace(base, task='test', batch=8, steps=base.steps // 2 | 1),
    ]


def bench_train(base: Job) -> None:
    compare('Training', base)


def bench_gpu(base: Job) -> None:
    """Compare with both peers, at the batch sizes of one GPU and of the paper's eight."""
    small_batch = replace(base, batch=max(base.batch // 8, 1), steps=2 * base.steps)
    for job in (small_batch, base, *_list_inference_jobs(base)):
        compare('Training' if job.task == 'train' else 'Inference', job, ('tuned', 'shipped', OURS))


def bench_infer(base: Job) -> None:
    for job in _list_inference_jobs(base):
        compare('Inference', job)


def bench_shipped(base: Job) -> None:
    compare('Training', base, ('shipped', OURS))
    compare('Inference', _list_inference_jobs(base)[0], ('shipped', OURS))


def bench_predict(base: Job) -> None:
    stock = replace(base, contender='tuned', task='test')
    photos = sorted((base.data / 'val2017').iterdir())[: base.steps + 1]
    for job in (stock, base):
        run_in_subprocess(end_to_end.prepare_weights, job)
    checkpoint = run_in_subprocess(predicting.write_checkpoint, base)
    in_float, in_int8 = run_in_subprocess(predicting.write_onnx, checkpoint, base)
    contenders: dict[str, tuple[Any, ...]] = {
        '`DetInferencer`, tuned': (predicting.measure_inferencer, stock),
        '`dsanet predict`': (predicting.measure_predict, checkpoint, base.precision),
        'The same, ONNX in fp32': (predicting.measure_predict, in_float, base.precision),
        'The same, ONNX in int8': (predicting.measure_predict, in_int8, base.precision),
    }
    rounds = [[run_in_subprocess(*call, photos) for call in contenders.values()] for _ in range(base.rounds)]
    runs = list(map(list, zip(*rounds, strict=True)))
    rows = [[name, *_format_comparison(runs[0], own, len(photos))] for name, own in zip(contenders, runs, strict=True)]
    print_table(f'From files to boxes, {base.precision}', ['Interface', 'Images/s', '× tuned'], rows)


def bench_variants(base: Job) -> None:
    compare('Training', replace(base, steps=base.steps // 2 | 1), ('tuned', *OTHERS))
    compare('Inference', replace(base, task='test', batch=1), ('tuned', *OTHERS))


def bench_fine_tuning(base: Job) -> None:
    compare(
        'Training at its own size',
        replace(base, batch=4, scale=None, steps=3 * base.steps),
        ('dsanet-conf_r18_fpn_finetune',),
    )


def bench_size(base: Job, scale: tuple[int, int]) -> None:
    job = replace(base, scale=scale, steps=base.steps if scale[0] < 1000 or DEVICE == 'cuda' else 1)
    compare(f'Training at {scale[0]}×{scale[1]}', job)
    compare(f'Inference at {scale[0]}×{scale[1]}', _list_inference_jobs(job)[0])


def bench_parts(base: Job) -> None:
    cases: dict[str, tuple[Any, ...]] = {
        'Targets and loss, 7 boxes an image': (parts.measure_targets_and_loss, 7),
        'Targets and loss, 1,000 boxes an image': (parts.measure_targets_and_loss, 1000),
        **{
            f'Attention on P3, {mode}, {precision}': (parts.measure_attention, mode == 'training', precision)
            for precision in dict.fromkeys([PRECISION, 'fp32'])
            for mode in ('inference', 'training')
        },
        'Pyramid pooling, forward + backward': (parts.measure_pooling, False),
        'The same, channels-last': (parts.measure_pooling, True),
        'COCO evaluation, 5,000 × 100 boxes': (parts.measure_evaluation, base.scratch),
    }
    rows = []
    for name, (function, *args) in cases.items():
        peer, ours = (run_in_subprocess(function, is_ours, *args) for is_ours in (False, True))
        times = [f'{1000 * peer.seconds:,.0f}', f'{1000 * ours.seconds:,.0f}', f'{peer.seconds / ours.seconds:.1f}']
        rows.append([name, *times, f'{peer.mebibytes:,.0f}', f'{ours.mebibytes:,.0f}'])
    print_table('Parts', ['Part', 'Peer ms', 'Our ms', '×', 'Peer MiB', 'Our MiB'], rows)


def bench_operators(base: Job) -> None:
    rows = []
    for work, training, batch in (('A training step', True, 2), ('A training step', True, 16), ('Inference', False, 1)):
        counts = [run_in_subprocess(operators.count, name, training, batch) for name in ('stock', OURS, OTHERS[1])]
        rows.append([work, str(batch), *(f'{count["calls"]:,} and {count["waits"]}' for count in counts)])
    print_table('Calls and waits', ['Work', 'Images', 'Stock', 'DSANet-Conf', 'With SPA'], rows)


def bench_loader(base: Job) -> None:
    rows = []
    for contender in ('shipped', OURS):
        job = replace(base, contender=contender, batch=16, steps=8)
        seconds = run_in_subprocess(end_to_end.load_images, job).seconds
        rows.append([contender, f'{3 * job.batch * job.steps / seconds:.0f}'])
    print_table('The training loader alone', ['Config', 'Images/s'], rows)


def bench_startup(base: Job) -> None:
    seconds = measure(lambda: subprocess.run([sys.executable, '-m', 'dsanet_mmdet', '--help'], stdout=subprocess.PIPE))
    rows = [['`dsanet --help`', f'{seconds.seconds:.2f}']]
    for contender in ('shipped', OURS):
        job = replace(base, contender=contender, batch=1, steps=1, scale=(64, 64))
        run(job)
        start = time.perf_counter()
        run(job)
        rows.append([f'Two tiny training steps from a new process, {contender}', f'{time.perf_counter() - start:.1f}'])
    print_table('Start-up', ['What', 'Seconds'], rows)


def bench_reading(base: Job, times: int = 1) -> None:
    directory = base.scratch / f'reading-{times}'
    run_in_subprocess(reading.write_set, directory, times)
    # Stock would need about 35 GiB at ten times the size.
    contenders = {'Stock `CocoDataset`': False} if times == 1 else {}
    contenders |= {'Ours, first run': True, 'Ours, cached': True}
    results = {name: run_in_subprocess(reading.load, ours, directory) for name, ours in contenders.items()}
    rows = [[name, f'{seconds:.1f}', f'{peak:,.0f}', f'{own:,.0f}'] for name, (seconds, peak, own) in results.items()]
    print_table(f"{times} × COCO train2017's size", ['Reader', 'Seconds', 'Peak MiB', "A worker's own MiB"], rows)


BENCHMARKS = {
    'train': bench_train,
    'infer': bench_infer,
    'parts': bench_parts,
    'predict': bench_predict,
    'gpu': bench_gpu,
    'operators': bench_operators,
    'variants': bench_variants,
    'shipped': bench_shipped,
    'fine-tuning': bench_fine_tuning,
    'small': lambda base: bench_size(base, (320, 192)),
    'large': lambda base: bench_size(base, (2000, 1200)),
    'loader': bench_loader,
    'startup': bench_startup,
    'report': lambda base: reporting.measure_report(sorted((base.data / 'val2017').iterdir())),
    'reading': bench_reading,
    'reading-10x': lambda base: bench_reading(base, times=10),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog='python -m benchmarks', description=__doc__)
    parser.add_argument('names', nargs='*', metavar='NAME', help=f'of {", ".join(BENCHMARKS)} (default: the first 3)')
    parser.add_argument('--data', type=Path, help="images in COCO 2017's layout, with its classes (default: noise)")
    parser.add_argument('--batch-size', type=int, default=16 if DEVICE == 'cuda' else 2, help='in training')
    parser.add_argument('--steps', type=int, default=21 if DEVICE == 'cuda' else 5, help='timed training steps')
    parser.add_argument('--rounds', type=int, default=3, help='in which the contenders take turns')
    parser.add_argument('--precision', choices=DTYPES, default=PRECISION, help='of our models and the tuned peer')
    parser.add_argument('--profile', action='store_true', help='also list the slowest kernels of each step')
    args = parser.parse_args()
    if unknown := set(args.names).difference(BENCHMARKS):
        parser.error(f'no such benchmark: {", ".join(unknown)}')
    hardware = torch.cuda.get_device_name() if DEVICE == 'cuda' else f'{platform.machine()} CPU'
    print(f'{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}')
    with TemporaryDirectory() as directory:
        scratch = Path(directory)
        os.environ['DSANET_CACHE'] = str(scratch / 'cache')
        if args.data is None:
            inputs.write_photos(scratch / 'photos', 64)
        data = (args.data or scratch / 'photos').absolute()
        base = Job(OURS, 'train', args.batch_size, args.steps, args.rounds, data, scratch, precision=args.precision)
        base = replace(base, profiled_steps=min(args.steps // 2 | 1, 4) if args.profile else 0)
        for name in args.names or list(BENCHMARKS)[:3]:
            BENCHMARKS[name](base)


if __name__ == '__main__':
    main()
