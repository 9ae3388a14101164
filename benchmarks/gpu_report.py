"""Runs the GPU tests, every command and the benchmarks, and writes one Markdown file. It needs no network.

A failure is recorded with the end of its log, and the other checks continue. Without a GPU, `--small` rehearses it.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.inputs import write_photos
from dsanet_mmdet.runs.config_files import list_shipped_configs
from dsanet_mmdet.runtime.process import count_available_cores

ROOT = Path(__file__).resolve().parent.parent
TIMEOUT_SECONDS, FAILURE_LINE_COUNT = 420, 40


class CommandResult(NamedTuple):
    command: str
    exit_status: int
    seconds: float
    output: str


def list_command_sequences(is_small: bool) -> list[list[str]]:
    """Return shell commands. Those of one sequence depend on each other, and the sequences are independent."""
    # Random weights would diverge at the recipes' learning rates.
    training = '--data $DATA --pretrained none --cfg-options optim_wrapper.optimizer.lr=1e-5'
    training += ' --image-size 128x96' if is_small else ''
    paper, all_parts = 'configs/dsanet_r50_fpn_1x_coco.py', 'dsanet-conf_spa-r50_fpn_1x_coco'
    detectors = [name for name in list_shipped_configs() if name.startswith('detectors/')][: 1 if is_small else None]
    return [
        ['$PYTHON -m pytest -m gpu -q -p no:cacheprovider'],
        ['dsanet doctor --check'],
        [
            'dsanet demo --work-dir $RUN',
            'dsanet predict $RUN $RUN/scenes/val2017 --out $RUN-predictions --attention',
            'dsanet export $RUN --out $RUN-shared',
            'dsanet export $RUN --out $RUN.onnx',
        ],
        [
            f'$PYTHON tools/train.py {paper} {training} --epochs 1 --work-dir $RUN',
            'dsanet train --resume $RUN --epochs 2',
            f'$PYTHON tools/test.py {paper} $RUN/epoch_2.pth --data $DATA --work-dir $RUN-test',
        ],
        [f'tools/dist_train.sh {all_parts} 1 {training} --epochs 1 --work-dir $RUN'],
        [f'dsanet train {all_parts} {training} --precision fp16 --accumulate 2 --epochs 1 --work-dir $RUN'],
        [f'dsanet train retinanet-conf_guided-r50_fpn_finetune {training} --epochs 1 --work-dir $RUN'],
        *([f'dsanet train {name} {training} --batch-size 2 --epochs 1 --work-dir $RUN'] for name in detectors),
    ]


def run_command(command: str, variables: dict[str, str]) -> CommandResult:
    """Run `command` in a shell in the checkout, with `variables` added to the environment."""
    start = time.monotonic()
    with subprocess.Popen(
        ['bash', '-c', f'dsanet() {{ "$PYTHON" -m dsanet_mmdet "$@"; }}; {command}'],
        cwd=ROOT,
        env={**os.environ, 'PYTHON': sys.executable, 'PYTHONUNBUFFERED': '1', **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=TIMEOUT_SECONDS)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output = f'{process.communicate()[0]}\nTimed out after {TIMEOUT_SECONDS} s.'
    result = CommandResult(command, process.returncode, time.monotonic() - start, output)
    print(f'Exit status {result.exit_status} after {result.seconds:.0f} s: {command}', flush=True)
    return result


def run_sequences(sequences: list[list[str]], data: Path, scratch: Path) -> list[CommandResult]:
    def run_sequence(index: int) -> list[CommandResult]:
        variables = {'DATA': str(data), 'RUN': str(scratch / f'run_{index}'), 'OMP_NUM_THREADS': '1'}
        return [run_command(command, variables) for command in sequences[index]]

    with ThreadPoolExecutor(count_available_cores()) as pool:
        return [result for results in pool.map(run_sequence, range(len(sequences))) for result in results]


def format_results(results: list[CommandResult]) -> str:
    """Return a table of `results`, and the end of the output of each check and each failure."""
    lines = ['| Command | Result | Seconds |', '| --- | --- | --- |']
    for command, exit_status, seconds, _ in results:
        lines.append(f'| `{command}` | {f"FAILED ({exit_status})" if exit_status else "Passed"} | {seconds:.0f} |')
    for command, exit_status, _, output in results:
        if exit_status or 'doctor' in command or 'pytest' in command:
            lines += ['', f'### `{command}`', '', '```', *output.splitlines()[-FAILURE_LINE_COUNT:], '```']
    return '\n'.join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(prog='python -m benchmarks.gpu_report', description=__doc__)
    parser.add_argument('--out', type=Path, default=Path('work_dirs/gpu-report.md'), help='(%(default)s)')
    parser.add_argument(
        '--data', type=Path, help="a small set in COCO 2017's layout, with its classes (default: noise)"
    )
    parser.add_argument('--small', action='store_true', help='use tiny images and batches')
    parser.add_argument('--only', choices=('commands', 'benchmarks'), help='run one of the two sections')
    args = parser.parse_args()
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as directory, args.out.open('w', encoding='utf-8') as report:
        scratch, results = Path(directory), []
        if args.data is None:
            write_photos(scratch / 'photos', 4 if args.small else 48)
        data = (args.data or scratch / 'photos').absolute()
        print('# GPU report', file=report)
        if args.only != 'benchmarks':
            results += run_sequences(list_command_sequences(args.small), data, scratch)
            print('\n## Commands\n', format_results(results), sep='\n', file=report, flush=True)
        if args.only != 'commands':
            options = shlex.join(['--data', str(data), *(['--batch-size=1', '--steps=1'] if args.small else [])])
            results.append(run_command(f'$PYTHON -m benchmarks gpu --rounds 1 --profile {options}', {}))
            print('\n## Benchmarks\n', results[-1].output, sep='\n', file=report)
    failure_count = sum(result.exit_status != 0 for result in results)
    print(f'Wrote {args.out}. {failure_count} of {len(results)} commands failed.')
    return int(failure_count > 0)


if __name__ == '__main__':
    sys.exit(main())
