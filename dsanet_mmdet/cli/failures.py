"""Converts a user error, a lack of memory or a signal into one message and an exit status."""

import logging
import multiprocessing
import os
import re
import shlex
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any, NoReturn
from urllib.error import URLError

from dsanet_mmdet.errors import ResultWarning, UserError
from dsanet_mmdet.runtime.process import stop_callbacks

OUT_OF_MEMORY = ('out of memory', "can't allocate memory", 'killed by signal: Killed')
UPSTREAM_NOISE = (
    'DeprecationWarning: ',
    'pkg_resources is deprecated',
    'torch.meshgrid',
    'faster_coco_eval is not installed',
    '`torch.jit.',
    'torch.utils.checkpoint: the',
    'Multi-processing start method',
    'Setting (OMP|MKL)_NUM_THREADS',
)
MISSING_PACKAGE = re.compile(r'is not installed|[Pp]lease (run "?pip )?install')  # As OpenMMLab words it
OPENMMLAB = r'(mmcv|mmdet|mmengine|mmpretrain)\b'


def run_guarded(command: Callable[[], int | None], argv: list[str]) -> int:
    """Run `command`, whose arguments were `argv`, and return its exit status. Known errors print one message."""
    if os.environ.get('DSANET_DEBUG'):
        return command() or 0
    hide_upstream_deprecations()
    warnings.showwarning = partial(_show_warning, warnings.showwarning)
    previous = {number: signal.signal(number, _make_signal_handler(argv)) for number in (signal.SIGINT, signal.SIGTERM)}
    if hasattr(os, 'register_at_fork'):
        # A Python handler misses a signal that arrives just before a worker blocks on a lock. `Pool.terminate` then
        # waits forever for that worker, as it sometimes would in mmdet's `eval_map`.
        os.register_at_fork(after_in_child=partial(signal.signal, signal.SIGTERM, signal.SIG_DFL))
    try:
        status = command() or 0
        if argv[0] in ('train', 'upgrade', 'test') and _is_distributed():
            _exit_immediately(status)
        return status
    except Exception as error:
        if (message := _explain_error(error, argv[0])) is None:
            raise
        print(f'error: {message}', file=sys.stderr)
        return 1
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _show_warning(show: Callable, message: Warning, category: type, *location: Any, **options: Any) -> None:
    if issubclass(category, ResultWarning):
        print(f'warning: {message}', file=sys.stderr)
    else:
        show(message, category, *location, **options)


def _explain_error(error: Exception, command: str) -> str | None:
    if isinstance(error, UserError):
        # A data loader's worker puts its traceback in front of the message.
        return str(error).rpartition(f'{type(error).__name__}: ')[2].strip()
    if isinstance(error, MemoryError) or any(sign in str(error) for sign in OUT_OF_MEMORY):
        if command in ('train', 'upgrade'):
            return (
                'Out of memory. Pass --accumulate 2 (or 4, 8, ...) to take each batch in that many parts, which keeps '
                'the global batch and the learning rate. Or lower --batch-size. Add --resume to continue.'
            )
        return 'Out of memory. Lower --batch-size.'
    if isinstance(error, ImportError | RuntimeError) and MISSING_PACKAGE.search(str(error)):
        return f'This job needs another package: {" ".join(str(error).split())}'
    if isinstance(error, ImportError):
        return f'{error}. Run `dsanet doctor` for the remedy.'
    if isinstance(error, URLError):
        return f'A download failed ({error.reason}). Check the network, or pass local files to --data or --pretrained.'
    if isinstance(error, OSError) and error.strerror:
        return f'{error.strerror}{f": {error.filename}" if error.filename else ""}'
    return None


def _make_signal_handler(argv: list[str]) -> Callable[[int, FrameType | None], None]:
    main_process = os.getpid()

    def stop(number: int, frame: FrameType | None) -> NoReturn:
        # Exits at once: an exception could be swallowed, or wait on workers. Checkpoints are written atomically.
        if os.getpid() == main_process:
            _kill_workers()
            for finish in stop_callbacks:
                with suppress(Exception):
                    finish()
            with suppress(OSError, RuntimeError):
                sys.stdout.flush()
            if os.environ.get('RANK', '0') == '0':
                os.write(2, os.fsencode(f'\nStopped.{_format_resume_hint(argv)}\n'))
        os._exit(128 + number)

    return stop


def _is_distributed() -> bool:
    return os.environ.get('WORLD_SIZE', '1') != '1'


def _exit_immediately(status: int) -> NoReturn:
    """Exit with `status` without Python's shutdown, in which a gloo thread can abort a finished run."""
    _kill_workers()
    logging.shutdown()
    sys.stdout.flush()
    os._exit(status)


def _kill_workers() -> None:
    if hasattr(signal, 'SIGCHLD'):  # Or PyTorch would report their deaths as an error.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for worker in multiprocessing.active_children():
        worker.kill()
        worker.join()


def _format_resume_hint(argv: list[str]) -> str:
    if argv[0] == 'upgrade':
        return ' If an epoch has been saved, `dsanet train --resume RUN` continues from it.'
    if argv[0] != 'train':
        return ''
    if _is_distributed():
        return ' To continue from the last checkpoint, repeat the command with --resume.'
    kept = [word for word in argv if word != '--overwrite']
    # Of two --resume flags the last counts, and a bare one means the latest checkpoint.
    names_run = '--resume' in kept[:-1] and os.path.isdir(kept[kept.index('--resume') + 1]) and '--work-dir' not in kept
    kept += [] if kept[-1] == '--resume' or names_run else ['--resume']
    return f' To continue from the last checkpoint:\n  dsanet {shlex.join(kept)}'


def hide_upstream_deprecations() -> None:
    """Ignore the warnings that OpenMMLab's calls of PyTorch cause, which users cannot fix."""
    for category in (DeprecationWarning, FutureWarning):
        warnings.filterwarnings('ignore', category=category, module=OPENMMLAB)
    for message in UPSTREAM_NOISE:
        warnings.filterwarnings('ignore', message=message)
