"""The files of a run. No other module defines their names."""

import json
import re
import shutil
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from dsanet_mmdet.compat.hub_weights import DEFAULT_FILE
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.files import PARTIAL_SUFFIX, compute_fingerprint, hash_file
from dsanet_mmdet.output_directory import OutputDirectory
from dsanet_mmdet.runs.zoo import find_zoo_model

POINTER, METRICS, REPORT, RESULTS = 'last_checkpoint', 'metrics.json', 'report.html', 'results'
SCALARS = '*/vis_data/scalars.json'
# Roles. A checkpoint's is 'checkpoint STEP' or 'best METRIC STEP'.
CONFIG, RESUMABLE, BEST = 'config', 'checkpoint', 'best'


class RunDirectory(OutputDirectory):
    def __init__(self, path: str | Path, inputs: Iterable[str | Path] = ()) -> None:
        super().__init__(path, inputs)
        is_unknown = (self.path / POINTER).is_file() and not self.has_written(self.path / POINTER)
        self._adopted = _infer_roles(self.path) if is_unknown else {}
        self.names |= {role: self._get_relative_name(path) for role, path in self._adopted.items()}

    @classmethod
    def from_source(cls, source: str | Path) -> 'RunDirectory':
        """Return the directory `source`, or the parent of the checkpoint `source`."""
        return cls(Path(source).parent if Path(source).is_file() else source)

    def list_checkpoints(self, kind: str = f'{RESUMABLE}|{BEST} .*') -> dict[Path, tuple[int, str]]:
        """Return the step and role of each checkpoint whose role matches `kind`, oldest first."""
        roles = sorted(
            (int(match[1]), role) for role in self.names if (match := re.fullmatch(rf'(?:{kind}) (\d+)', role))
        )
        return {path: (step, role) for step, role in roles if (path := self.find(role))}

    def find_latest_checkpoint(self) -> Path | None:
        """Return the checkpoint to resume from. Before any run, that may be one that the user copied here."""
        user_files = (
            _index_by_step(self.path, r'(?:epoch|iter)_(\d+)\.pth').values() if CONFIG not in self.names else ()
        )
        candidates = self.list_checkpoints(RESUMABLE) or [
            path for path in user_files if str(path.resolve()) not in self.inputs
        ]
        return next(reversed(candidates), None)

    def find_best_checkpoint(self) -> Path | None:
        """Return the best checkpoint by the first monitored metric, or the latest if there was no validation."""
        metric = next((role.rpartition(' ')[0] for role in self.names if role.startswith(f'{BEST} ')), BEST)
        return next(reversed(self.list_checkpoints(re.escape(metric))), self.find_latest_checkpoint())

    def find_config_file(self) -> Path:
        """Return the path of the stored config, or raise an error if there is none."""
        if not (path := self.find(CONFIG)):
            raise UserError(
                f"{self.path} is not a run's directory, or its config is gone. Name the config in the command."
            )
        return path

    def read_metrics(self) -> dict:
        """Return the metrics of the last evaluation."""
        return json.loads((self.find(METRICS) or self.path / METRICS).read_bytes())

    def save_metrics(self, metrics: dict) -> None:
        """Write `metrics` as those of the last evaluation."""
        self.write_text(METRICS, json.dumps(metrics, indent=2) + '\n')

    def get_test_directory(self, timestamp: str | None = None) -> 'RunDirectory':
        """Return the directory for a test's output: a subdirectory named `timestamp` if this one holds a run."""
        return (
            RunDirectory(self.path / (timestamp or time.strftime('%Y%m%d_%H%M%S'))) if self.list_checkpoints() else self
        )

    def store_labels(self, split: str, labels: Path) -> Path:
        """Copy the converted `labels` of `split` here, under a name with their hash, and return the copy."""
        name = f'data/{split}_{hash_file(labels)[:8]}.json'
        is_there = (kept := self.find(name)) and self.has_written(kept)
        return kept if kept and is_there else self.write(name, lambda path: shutil.copyfile(labels, path))

    def refuse_if_taken(self, resumed: str | None = None) -> None:
        """Raise an error if this directory has checkpoints, unless `resumed` is one of them."""
        if self.list_checkpoints() and self._get_step(resumed) is None:
            raise UserError(
                f"{self.path} already holds a run's checkpoints. Pass --resume to continue that run, --work-dir "
                'DIR to start another, or --overwrite to delete them.'
            )

    def begin(self, config_name: str, config_text: str, resumed: str | None) -> None:
        """Store `config_text` as `config_name`, and remove the checkpoints that do not precede `resumed`.

        Call it only once the run is certain to start.
        """
        dumps = {dump.read_bytes() for dump in self.path.glob('*/vis_data/config.py')} if self._adopted else ()
        for role, path in self._adopted.items():
            is_edited = role == CONFIG and path.read_bytes() not in dumps
            self.note(role, path, '' if is_edited else compute_fingerprint(path))
        for partial in self.path.glob(f'.*{PARTIAL_SUFFIX}'):
            partial.unlink()
        resumed_step = self._get_step(resumed)
        for saved_at, role in self.list_checkpoints().values():
            if resumed_step is None or saved_at > resumed_step:
                self.remove(role, keep_backup=resumed_step is not None)
        for role in {POINTER, METRICS, REPORT}.intersection(self.names) if resumed_step is None else ():
            self.remove(role)
        if resumed and resumed_step is None and Path(resumed).is_file():  # Until the run has one of its own
            self.note(f'{RESUMABLE} 0', Path(resumed), '')
        self.write_text(config_name, config_text, CONFIG)

    def add_checkpoint(self, path: Path, kind: str, step: int, save: Callable[[Path], object], keep: int) -> Path:
        """Write the checkpoint of `step` to `path` with `save`, then delete all but `keep` of its `kind`."""
        try:
            path = self.write(path.absolute(), save, f'{kind} {step}')
            if kind == RESUMABLE:
                self.write_text(POINTER, str(path))
        except OSError as error:
            advice = 'The earlier checkpoints are intact. Free some disk space, then --resume.'
            raise UserError(f'Could not save {path}: {error.strerror}. {advice}') from error
        for _, role in list(self.list_checkpoints(re.escape(kind)).values())[: -keep if keep > 0 else 0]:
            self.remove(role)
        return path

    def _get_step(self, checkpoint: str | None) -> int | None:
        target = Path(checkpoint).resolve() if checkpoint else None
        return next((step for path, (step, _) in self.list_checkpoints().items() if path.resolve() == target), None)


def resolve_checkpoint(source: str | Path) -> str:
    """Return the checkpoint for `source`: a run's best epoch, an export's weights, a zoo URL, or `source` itself."""
    listed = find_zoo_model(source)
    if listed or not Path(source).is_dir():
        return listed.weights if listed else str(source)
    shared = Path(source, DEFAULT_FILE)
    return str(RunDirectory(source).find_best_checkpoint() or (shared if shared.is_file() else source))


def _infer_roles(directory: Path) -> dict[str, Path]:
    """Return the files by role in a `directory` without a journal, as format 1 and mmengine write it."""
    pointed = Path((directory / POINTER).read_text(encoding='utf-8', errors='replace').strip()[:4000])
    parent = directory if (directory / pointed.name).is_file() else pointed.parent  # The directory may have moved.
    if not (name := re.fullmatch(r'(.*?)(\d+)(\D*\.pth)', pointed.name)) or not (parent / pointed.name).is_file():
        return {}
    pattern = rf'{re.escape(name[1])}(\d+){re.escape(name[3])}'
    files = {
        f'{RESUMABLE} {step}': path for step, path in _index_by_step(parent, pattern).items() if step <= int(name[2])
    }
    dumps = [
        path for path in directory.glob('*.py') if re.search(rb'(?s)\nlauncher = .*\nwork_dir = ', path.read_bytes())
    ]
    files |= {POINTER: directory / POINTER} | (
        {CONFIG: max(dumps, key=lambda path: path.stat().st_mtime)} if dumps else {}
    )
    if dumps and b"'DSARunner'" in files[CONFIG].read_bytes():
        files |= {name: directory / name for name in (METRICS, REPORT) if (directory / name).is_file()}
    for key in json.loads(files[METRICS].read_bytes()) if METRICS in files else ():
        best = _index_by_step(parent, re.escape(f'best_{key}_'.replace('/', '_')) + pattern)
        files |= {f'{BEST} {key} {step}': path for step, path in best.items()}
    return files


def _index_by_step(directory: Path, pattern: str) -> dict[int, Path]:
    return dict(
        sorted((int(match[1]), path) for path in directory.glob('*') if (match := re.fullmatch(pattern, path.name)))
    )
