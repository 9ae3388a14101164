"""Reads a run's logged scalars back."""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

Series = dict[str, dict[int, float]]


def read_history(logs: Sequence[Path]) -> Series:
    """Return each scalar by step from `logs`, one file for each start of the run, in order.

    Where a later start went back to an earlier step, what had been logged from there on no longer counts.
    """
    series: Series = defaultdict(dict)
    for path in logs:
        for line in path.read_text(encoding='utf-8').splitlines():
            with suppress(json.JSONDecodeError):  # A kill can cut the last line short.
                record = json.loads(line)
                step = record.pop('step')
                for name, value in record.items():
                    while series[name] and next(reversed(series[name])) >= step:
                        series[name].popitem()
                    series[name][step] = value
    return series
