"""The table of `dsanet compare`: each config's scores over its seeds."""

import math
from collections.abc import Mapping, Sequence
from statistics import mean, stdev
from typing import NamedTuple

# Each metric's heading, and the factor that makes it a percentage. Rows are compared by the first that they all have.
COLUMNS = {
    'coco/bbox_mAP': ('AP', 100),
    'coco/bbox_mAP_50': ('AP50', 100),
    'coco/segm_mAP': ('Mask AP', 100),
    'accuracy/top1': ('Top 1', 1),
}


class Result(NamedTuple):
    metrics: dict[str, float]  # Of the last epoch: the best one would have been chosen on the reported data.
    seconds: float
    seed: int


def format_comparison_table(results: Mapping[str, Sequence[Result]], published: Mapping[str, float]) -> str:
    """Return a Markdown table of each config's `results`. `published` has the paper's AP for some configs."""
    finished = [result for runs in results.values() for result in runs]
    keys = [key for key in COLUMNS if finished and all(key in result.metrics for result in finished)]
    header = ['Config', 'Seeds', *(COLUMNS[key][0] for key in keys), 'Against the first row', 'Minutes a run']
    header += ["The paper's AP"] if published else []
    rows, first_scores = [header, ['---'] * len(header)], None
    for name, runs in results.items():
        scores = [[COLUMNS[key][1] * run.metrics[key] for run in runs] for key in keys]
        ranked_by = dict(zip((run.seed for run in runs), scores[0], strict=True)) if scores else {}
        row = [name.replace('|', r'\|'), str(len(runs)), *map(_format_mean_and_deviation, scores)]
        row.append('' if first_scores is None else _format_difference(ranked_by, first_scores))
        row.append(f'{mean(run.seconds for run in runs) / 60:.1f}' if runs else '')
        rows.append([*row, str(published.get(name, ''))] if published else row)
        first_scores = ranked_by if first_scores is None else first_scores
    return ''.join(f'| {" | ".join(row)} |\n' for row in rows)


def _format_mean_and_deviation(scores: Sequence[float]) -> str:
    if len(scores) < 2:
        return f'{scores[0]:.1f}' if scores else ''
    return f'{mean(scores):.1f} ± {stdev(scores):.1f}'


def _format_difference(scores: Mapping[int, float], others: Mapping[int, float]) -> str:
    """Return the mean and standard error of `scores` − `others`, paired by seed."""
    if not (differences := [scores[seed] - others[seed] for seed in scores if seed in others]):
        return ''
    text = f'{round(mean(differences), 1) + 0.0:+.1f}'  # Adding 0 turns -0.0 into 0.0.
    return f'{text} ± {stdev(differences) / math.sqrt(len(differences)):.1f}' if len(differences) > 1 else text
