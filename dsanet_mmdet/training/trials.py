"""Runs many trainings, each in its own process and directory, so that they can be stopped and resumed."""

import json
import os
import subprocess
import time
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from dsanet_mmdet.errors import UserError
from dsanet_mmdet.evaluation.comparison import Result
from dsanet_mmdet.files import write_text
from dsanet_mmdet.runs.run_directory import RunDirectory
from dsanet_mmdet.runtime.process import count_available_cores

RECORD, LOG = 'trial.json', 'trial.log'
POLL_SECONDS = 0.2
RECORD_SECONDS = 10  # The most running time that a kill can leave uncounted


@dataclass
class Record:
    settings: str  # A digest of everything that the result depends on
    seconds: float = 0
    finished: bool = False


class Trial:
    """One training. `command` must resume from `directory` if that has checkpoints."""

    def __init__(self, command: Sequence[str], directory: Path, settings: str, seed: int) -> None:
        self.command, self.directory, self.log, self.seed = command, directory, directory / LOG, seed
        self.record = Record(settings)
        has_run, earlier = bool(RunDirectory(directory).find_latest_checkpoint()), Record('unknown')
        if has_record := (directory / RECORD).is_file():
            with suppress(TypeError, ValueError):
                earlier = Record(**json.loads((directory / RECORD).read_bytes()))
        if has_run or earlier.finished or (has_record and earlier.settings == 'unknown'):
            self.record = earlier  # Otherwise nothing of it is left to mix up with this one.
        if self.record.settings != settings:
            raise UserError(
                f'{directory} holds a run with another config, other flags or other data. Delete that directory, '
                'or choose another --work-dir.'
            )

    @property
    def result(self) -> Result | None:
        if not self.record.finished:
            return None
        return Result(RunDirectory(self.directory).read_metrics(), self.record.seconds, self.seed)

    def start(self, environment: dict[str, str], gpus: str | None) -> None:
        """Start the process with `environment`, and with `gpus` as its CUDA_VISIBLE_DEVICES unless that is None."""
        self.gpus, environment = gpus, environment | ({} if gpus is None else {'CUDA_VISIBLE_DEVICES': gpus})
        self.counted_until = time.monotonic()
        self._count_time()
        with self.log.open('ab') as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=subprocess.STDOUT, env=environment)

    def has_exited(self) -> bool:
        """Return whether the process has exited, and update the record."""
        status = self.process.poll()
        self.record.finished = status == 0
        if status is not None or time.monotonic() - self.counted_until > RECORD_SECONDS:
            self._count_time()
        return status is not None

    def read_last_error(self) -> str:
        """Return our last error message in the log, or else its last line. Under torchrun the two differ."""
        lines = self.log.read_text(encoding='utf-8', errors='replace').splitlines() or ['']
        return next((line for line in reversed(lines) if line.startswith('error: ')), lines[-1])

    def stop(self) -> None:
        """Terminate the process, and wait for it."""
        self.process.terminate()
        self.process.wait()
        self.has_exited()

    def _count_time(self) -> None:
        now = time.monotonic()
        self.record.seconds += now - self.counted_until
        self.counted_until = now
        write_text(self.directory / RECORD, json.dumps(asdict(self.record)))


def partition_gpus(devices_each: int) -> list[str]:
    """Return the visible GPUs as values for CUDA_VISIBLE_DEVICES, with `devices_each` in each."""
    count = torch.cuda.device_count()
    names = os.environ.get('CUDA_VISIBLE_DEVICES', ','.join(map(str, range(count)))).split(',')[:count]
    return [','.join(names[start : start + devices_each]) for start in range(0, count - devices_each + 1, devices_each)]


def run_trials(trials: Sequence[Trial], concurrency: int, gpus: Sequence[str] = ()) -> Generator[Trial, None, None]:
    """Run the unfinished `trials`, `concurrency` at a time, and yield each as it exits. Closing stops the others.

    Args:
        gpus: Each run's CUDA_VISIBLE_DEVICES is the one of these that the fewest others have.
    """
    environment = dict(os.environ)
    if concurrency > 1:  # Threads that outnumber the cores slow each other down badly.
        environment['OMP_NUM_THREADS'] = str(max(count_available_cores() // concurrency, 1))
    waiting, running = [trial for trial in trials if not trial.record.finished], list[Trial]()
    try:
        while waiting or running:
            while waiting and len(running) < concurrency:
                free = min(gpus, key=lambda candidate: sum(trial.gpus == candidate for trial in running), default=None)
                waiting[0].start(environment, free)
                running.append(waiting.pop(0))
            time.sleep(POLL_SECONDS)
            for trial in [trial for trial in running if trial.has_exited()]:
                running.remove(trial)
                yield trial
    finally:
        for trial in running:
            trial.stop()
