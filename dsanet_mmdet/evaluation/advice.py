"""Suggests the changes that are most likely to raise AP, from one run's metrics."""

import math
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from dsanet_mmdet.evaluation import mistakes
from dsanet_mmdet.evaluation.diagnosis import Diagnosis
from dsanet_mmdet.evaluation.history import Series

MAX_LISTED_FILES = 8
ENLARGEMENT, MAX_SIDE = 1.5, 2000
OVERFITTING_RATIO = 1.05  # The validation loss, over its lowest


class Run(NamedTuple):
    """What a command needs to train the run again."""

    config: str
    directory: str
    length: tuple[str, float]  # Such as ('--epochs', 12)
    image_size: tuple[int, int] | None  # None where --image-size cannot change it

    def format_command(self, suffix: str, *flags: str) -> str:
        """Return the command that repeats the run with `flags`, in a directory whose name ends with `suffix`."""
        return shlex.join(['dsanet', 'train', self.config, *flags, '--work-dir', f'{self.directory}_{suffix}'])


class Advice(NamedTuple):
    gain: float  # An estimate of the AP gain, used only for ranking
    title: str
    reason: str
    command: str = ''
    files: tuple[str, ...] = ()


def select_advice(diagnosis: Diagnosis, history: Series, run: Run | None, count: int = 3) -> list[Advice]:
    """Return the `count` suggestions of highest estimated gain, from a `run`'s `diagnosis` and scalar `history`."""
    candidates = [
        *_advise_on_training(diagnosis, history, run),
        *_advise_on_labels(diagnosis),
        *_advise_on_examples(diagnosis, history),
    ]
    return sorted((advice for advice in candidates if advice.command or advice.files), key=lambda item: -item.gain)[
        :count
    ]


def advise_longer_training(run: Run, gain: float, reason: str) -> Advice:
    """Return the suggestion to double the length of `run`, with its estimated `gain` and `reason`."""
    flag, length = run.length
    return Advice(gain, 'Train for twice as long', reason, run.format_command('longer', flag, f'{2 * length:g}'))


def _advise_on_training(diagnosis: Diagnosis, history: Series, run: Run | None) -> Iterator[Advice]:
    if run is None:
        return
    aps = list(next((values for name, values in history.items() if name.endswith('mAP')), {}).values())
    if len(aps) < 2:
        reason = f'The run was too short to show where AP levels off, and it ended at {100 * diagnosis.total.ap:.1f}.'
        yield advise_longer_training(run, 0.08 * (1 - diagnosis.total.ap), reason)
    elif (rise := aps[-1] - (halfway := aps[(len(aps) - 1) // 2])) > 0 and not _is_overfitting(history):
        yield advise_longer_training(
            run, rise / 2, f'AP rose from {100 * halfway:.1f} to {100 * aps[-1]:.1f} in the second half.'
        )
    if run.image_size and ENLARGEMENT * max(run.image_size) <= MAX_SIDE:
        size = 'x'.join(str(32 * math.ceil(ENLARGEMENT * side / 32)) for side in run.image_size)
        small, *larger = diagnosis.by_size
        others = max(larger, key=lambda counts: counts.objects)
        gain = diagnosis.ap_lost[mistakes.MISPLACED] / 4
        reason = f'Misplaced boxes cost {100 * diagnosis.ap_lost[mistakes.MISPLACED]:.1f} points of AP50.'
        if small.objects and (lag := (others.ap - small.ap) * small.objects / diagnosis.total.objects) > 0:
            gain += lag / 3
            reason += (
                f' The {small.objects:,} small objects have AP {100 * small.ap:.1f}, and larger ones '
                f'{100 * others.ap:.1f}.'
            )
        if gain > 0:
            yield Advice(gain, 'Train on larger images', reason, run.format_command('larger', '--image-size', size))


def _advise_on_labels(diagnosis: Diagnosis) -> Iterator[Advice]:
    suspects = mistakes.find_suspect_labels(diagnosis.mistakes)
    reason = (
        f'In {len(suspects):,} places the model confidently disagrees with the labels. If the labels are wrong '
        'there, the training labels probably have the same faults.'
    )
    gain = sum(entry.doubt for entry in suspects) / max(diagnosis.total.objects, 1) / 2
    yield Advice(gain, 'Check the labels of these images', reason, files=_list_file_names(diagnosis, suspects))

    between, names = diagnosis.wrong_classes, diagnosis.evaluation.classes
    pair = np.unravel_index((between + between.T).argmax(), between.shape)
    truth, detections = diagnosis.evaluation.truth, diagnosis.evaluation.detections
    confused = [
        entry
        for entry in diagnosis.mistakes
        if entry.kind == mistakes.WRONG_CLASS
        and {truth.labels[entry.truth], detections.labels[entry.detection]} == set(pair)
    ]
    reason = (
        f'Wrong classes cost {100 * diagnosis.ap_lost[mistakes.WRONG_CLASS]:.1f} points of AP50, and these two are '
        'confused most. Add training images like these, or merge the two if people cannot tell them apart either.'
    )
    title = f'Teach it to tell {names[pair[0]]} from {names[pair[1]]}'
    yield Advice(
        diagnosis.ap_lost[mistakes.WRONG_CLASS] / 2, title, reason, files=_list_file_names(diagnosis, confused)
    )


def _advise_on_examples(diagnosis: Diagnosis, history: Series) -> Iterator[Advice]:
    truth, total = diagnosis.evaluation.truth, diagnosis.total
    scored = {label: counts for label, counts in enumerate(diagnosis.by_class) if counts.objects}
    if len(scored) > 1:
        weakest = min(scored, key=lambda label: scored[label].ap)
        counts, name = scored[weakest], diagnosis.evaluation.classes[weakest]
        images = Counter(truth.images[diagnosis.point.is_missed & (truth.labels == weakest)].tolist())
        reason = (
            f'Its AP is {100 * counts.ap:.1f}, against {100 * total.ap:.1f} over all classes, and '
            f'{counts.objects - counts.found:,} of its {counts.objects:,} objects are missed, as in these images.'
        )
        files = tuple(diagnosis.file_names[image] for image, _ in images.most_common(MAX_LISTED_FILES))
        yield Advice((total.ap - counts.ap) / len(scored) / 2, f'Label more examples of {name}', reason, files=files)

    errors = np.add(*diagnosis.errors_by_image)
    worst = diagnosis.find_worst_images(MAX_LISTED_FILES)
    gain = (diagnosis.ap_lost[mistakes.MISSED] + diagnosis.ap_lost[mistakes.BACKGROUND]) / 4
    reason = f'They hold {errors[worst].sum():,} of the {errors.sum():,} misses and false alarms.'
    if _is_overfitting(history):
        gain += 0.03
        reason += ' The validation loss has begun to rise, so the model is overfitting.'
    files = tuple(diagnosis.file_names[image] for image in worst)
    yield Advice(gain, 'Label more images like these', reason, files=files)


def _is_overfitting(history: Series) -> bool:
    losses = list(history.get('val_loss', {}).values())
    return bool(losses) and losses[-1] > OVERFITTING_RATIO * min(losses)


def _list_file_names(diagnosis: Diagnosis, selected: Iterable[mistakes.Mistake]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(diagnosis.file_names[mistake.image] for mistake in selected))[:MAX_LISTED_FILES]
