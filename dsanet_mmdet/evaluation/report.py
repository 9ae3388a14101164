"""A run's `report.html`: one file, with its charts and pictures inside it. The page is the template beside this."""

import base64
import io
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jinja2 import Environment, StrictUndefined
from matplotlib.figure import Figure

from dsanet_mmdet.evaluation import advice, galleries
from dsanet_mmdet.evaluation.diagnosis import Diagnosis
from dsanet_mmdet.evaluation.history import Series
from dsanet_mmdet.evaluation.metric import Evaluation
from dsanet_mmdet.evaluation.operating_point import MIN_OBJECTS

MAX_MATRIX_CLASSES = 12  # A larger matrix cannot be read.
# The title of each chart, its x axis, and which scalars it shows.
CHARTS: list[tuple[str, str, Callable[[str], bool]]] = [
    ('Loss', 'iteration', lambda name: name.startswith('loss') or name == 'val_loss'),
    ('Validation', 'epoch', lambda name: name.endswith(('mAP', '_mAP_50', '_mAP_75')) or '/top' in name),
    ('γ, the weight of the attention', 'iteration', lambda name: name.startswith('gamma/')),
]


class Matrix(NamedTuple):
    names: list[str]  # Of the rows and columns, but for the last
    counts: list[list[int]]
    pairs: list[tuple[str, str, int]]  # The commonest confusions: labelled, detected, count


def render_report(
    title: str, metrics: dict, history: Series, evaluation: Evaluation | None, run: advice.Run | None = None
) -> str:
    """Return the HTML report `title`, from the `metrics`, the scalar `history` and the `evaluation`.

    `run` lets the advice include commands.
    """
    point = evaluation and evaluation.operating_point
    values: dict = dict(title=title, charts=_build_charts(history), evaluation=evaluation, diagnosis=None, advice=[])
    values['metrics'] = {name: value for name, value in metrics.items() if isinstance(value, float)}
    if evaluation and point:
        diagnosis = Diagnosis(evaluation, point)
        values |= dict(
            diagnosis=diagnosis,
            advice=advice.select_advice(diagnosis, history, run),
            matrix=_build_confusion_matrix(diagnosis),
        )
        values |= dict(galleries=galleries.build_galleries(diagnosis), min_objects=MIN_OBJECTS)
    elif evaluation and run:
        values['advice'] = [advice.advise_longer_training(run, 0, 'The model has not yet learnt to find any object.')]
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(
        # COCO's -1 means that there is no such object.
        points=lambda value: '–' if value < 0 else f'{100 * value:.1f}',
        percent=lambda value: '–' if value < 0 else f'{value:.0%}',
        count='{:,}'.format,
        base64=lambda content: base64.b64encode(content).decode(),
    )
    template = Path(__file__).with_suffix('.html').read_text(encoding='utf-8')
    # A file's name may have bytes that are no text.
    return environment.from_string(template).render(values).encode(errors='replace').decode()


def _build_confusion_matrix(diagnosis: Diagnosis) -> Matrix:
    """Return the matrix of `diagnosis`. Beyond `MAX_MATRIX_CLASSES`, the least confused classes are merged."""
    counts, names = diagnosis.confusions, list(diagnosis.evaluation.classes)
    between = diagnosis.wrong_classes
    commonest = zip(*np.unravel_index(np.argsort(-between, None, 'stable')[:10], between.shape), strict=True)
    pairs = [
        (names[true], names[predicted], int(between[true, predicted]))
        for true, predicted in commonest
        if between[true, predicted]
    ]
    if len(names) > MAX_MATRIX_CLASSES + 1:
        kept = np.sort(np.lexsort((-counts[:-1].sum(1), -(between + between.T).max(1)))[:MAX_MATRIX_CLASSES])
        groups = np.full(len(counts), len(kept))
        groups[kept], groups[-1] = np.arange(len(kept)), len(kept) + 1
        members = np.eye(len(kept) + 2, dtype=int)[groups]
        counts = members.T @ counts @ members
        names = [*(names[label] for label in kept), f'{len(names) - len(kept)} other classes']
    return Matrix(names, counts.tolist(), pairs)


def _build_charts(history: Series) -> dict[str, bytes]:
    charts = {}
    for title, x_label, shows in CHARTS:
        if names := [name for name in history if shows(name)]:
            figure = Figure(figsize=(4.6, 3.4), layout='constrained')
            axes = figure.subplots(subplot_kw=dict(title=title, xlabel=x_label))
            for name in names:
                steps, values = zip(*history[name].items(), strict=True)
                label = {'loss': 'training loss', 'val_loss': 'validation loss'}.get(name, name.rpartition('/')[2])
                width = 0.8 if name.startswith('loss_') else 1.8
                axes.plot(steps, values, '.-' if len(steps) < 40 else '-', label=label, linewidth=width)
            axes.legend(fontsize='small', ncols=1 + len(names) // 6)
            axes.grid(alpha=0.3)
            axes.locator_params(axis='x', integer=True)
            with warnings.catch_warnings(), io.BytesIO() as file:
                warnings.simplefilter('ignore', UserWarning)
                figure.savefig(file, format='svg')
                charts[title] = file.getvalue()
    return charts
