import re
import shlex
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.reporting import synthesize_evaluation
from dsanet_mmdet.cli import parse
from dsanet_mmdet.evaluation import advice, mistakes
from dsanet_mmdet.evaluation.coco_eval import IOU_THRESHOLDS, Objects, evaluate
from dsanet_mmdet.evaluation.diagnosis import Diagnosis
from dsanet_mmdet.evaluation.metric import Evaluation
from dsanet_mmdet.evaluation.operating_point import Thresholds, find_operating_point
from dsanet_mmdet.evaluation.report import render_report

RUN = advice.Run('my run/it.py', 'my run', ('--epochs', 6), (416, 320))


def make_objects(rows, **columns):
    rows = np.array(rows, float)
    return Objects(rows[:, 0].astype(int), rows[:, 1].astype(int), rows[:, 2:], **columns)


def diagnose_case(evaluation, truth, detections, **changes):
    sizes, classes = np.array([own.size for own in evaluation.results]), len(evaluation.classes)
    curves = evaluate(truth, detections, sizes, classes, 'pycocotools', IOU_THRESHOLDS, (1, 10, 100))
    evaluation = replace(evaluation, truth=truth, detections=detections, curves=curves, **changes)
    return Diagnosis(evaluation, evaluation.operating_point)


@pytest.fixture(scope='module')
def evaluation(scenes):
    many = synthesize_evaluation([scenes / 'val2017/0001.png'], images=60, objects=3, detections=6)
    results = [replace(own, path=f'/data/{own.image_id}.png') for own in many.results]
    return replace(many, results=results, classes=('a', 'b', 'c'))


@pytest.fixture(scope='module')
def diagnosis(evaluation):
    return diagnose_case(
        evaluation, *(own._replace(labels=own.labels % 3) for own in (evaluation.truth, evaluation.detections))
    )


def test_each_kind_of_mistake_is_told_apart_and_counted(evaluation):
    places = [[0, label, 20 * index, 0, 10, 10] for index, label in enumerate([0, 1, 0, 0, 0])]
    truth = make_objects(places, areas=np.full(5, 100.0), crowd=np.arange(5) == 4)
    actual = [
        places[0],
        places[0],
        [0, 0, 20, 0, 10, 10],
        [0, 0, 45, 0, 10, 10],
        [0, 2, 0, 50, 9, 9],
        places[4],
        places[3],
    ]
    scores = np.array([0.95, 0.9, 0.8, 0.7, 0.6, 0.6, 0.1])
    own = diagnose_case(evaluation, truth, make_objects(actual, scores=scores), thresholds=Thresholds(0.5, (0.5,) * 3))
    kinds = [(mistake.kind, mistake.detection, mistake.truth) for mistake in own.mistakes]
    assert kinds == [('Dupe', 1, 0), ('Cls', 2, 1), ('Loc', 3, 2), ('Bkg', 4, -1), ('Miss', -1, 3)]
    assert [tally[:3] for tally in own.by_class] == [(3, 1, 3), (1, 0, 0), (0, 0, 1)]
    assert (own.total.precision, own.total.recall) == (1 / 5, 1 / 4)
    assert own.confusions.tolist() == [[1, 0, 0, 2], [1, 0, 0, 0], [0, 0, 0, 0], [2, 0, 1, 0]]


def test_a_class_with_enough_objects_gets_the_threshold_with_its_best_f1(diagnosis):
    truth, detections = diagnosis.evaluation.truth, diagnosis.evaluation.detections
    for label, tally in enumerate(diagnosis.by_class):
        f1s = []
        for threshold in (0, *detections.scores[detections.labels == label]):
            point = find_operating_point(truth, detections, 3, Thresholds(0, (threshold,) * 3))
            shown, hits = (own[detections.labels == label].sum() for own in (point.is_shown, point.is_true_positive))
            f1s.append(2 * hits / (shown + tally.objects))
        assert 2 * tally.found / (tally.found + tally.false_positives + tally.objects) == pytest.approx(max(f1s))
    few = find_operating_point(
        truth.select_rows(truth.images < 10), detections.select_rows(detections.images < 10), 3
    ).thresholds
    assert set(few.by_class) == {few.overall}


def test_the_interval_is_as_wide_as_a_bootstrap_finds(diagnosis):
    def drawn(own, images):
        rows = [np.flatnonzero(own.images == image) for image in images]
        return own.select_rows(np.concatenate(rows))._replace(images=np.arange(60).repeat(list(map(len, rows))))

    aps, evaluation = [], diagnosis.evaluation
    for images in np.random.default_rng(1).integers(0, 60, (150, 60)):
        sides = (drawn(own, images) for own in (evaluation.truth, evaluation.detections))
        aps.append(evaluate(*sides, np.full((60, 2), 64), 3, 'hotcoco', IOU_THRESHOLDS, [100]).summarize()['mAP'])
    assert diagnosis.margin == pytest.approx(1.96 * np.std(aps), rel=0.25)


@pytest.mark.parametrize('fault', ['class', 'missing', 'moved', 'spurious'])
def test_corrupted_labels_are_the_first_suspects(diagnosis, fault):
    truth, corrupted = diagnosis.evaluation.truth, np.arange(0, 180, 30)
    scores = np.random.default_rng(0).uniform(0.5, 0.9, 180)
    scores[corrupted] = 0.85
    actual, labels, boxes = Objects(*truth[:3], scores), truth.labels.copy(), truth.boxes.copy()
    labels[corrupted] = (labels[corrupted] + (fault == 'class')) % 3
    boxes[corrupted, :2] += {'moved': 0.35 * boxes[corrupted, 2:], 'spurious': 100}.get(fault, 0)
    is_kept = ~np.isin(np.arange(180), corrupted)
    truth = truth._replace(labels=labels, boxes=boxes).select_rows(is_kept | (fault != 'missing'))
    own = diagnose_case(diagnosis.evaluation, truth, actual.select_rows(is_kept | (fault != 'spurious')))
    assert sorted(suspect.image for suspect in mistakes.find_suspect_labels(own.mistakes)) == list(corrupted // 3)


@given(st.integers(0, 999), st.integers(1, 5), st.integers(0, 9), st.integers(0, 9), st.booleans(), st.booleans())
def test_any_evaluation_gets_a_report(evaluation, seed, images, true, actual, has_thresholds, is_usual):
    def some(count, **columns):
        return Objects(
            draws.integers(0, images, count),
            draws.integers(0, 3, count),
            draws.choice([0.0, 8, 9], (count, 4)),
            **columns,
        )

    draws, results = np.random.default_rng(seed), [replace(own, path='') for own in evaluation.results[:images]]
    truth, detections = (
        some(true, areas=np.ones(true), crowd=draws.random(true) < 0.2),
        some(actual, scores=draws.random(actual)),
    )
    settings = (IOU_THRESHOLDS, (1, 10, 100)) if is_usual else (np.array([0.75]), (300,))
    curves = evaluate(truth, detections, np.full((images, 2), 64), 3, 'hotcoco', *settings)
    own = Evaluation(
        evaluation.classes, results, truth, detections, curves, Thresholds(0.5, (0.5,) * 3) if has_thresholds else None
    )
    page = render_report('any', {}, {}, own, RUN)
    assert 'id="summary"' in page
    assert not re.search(r'\bnan\b', page)


def test_a_higher_limit_on_detections_keeps_the_interval(diagnosis):
    curves = diagnosis.evaluation.curves._replace(limits=(1, 10, 100, 300))
    assert Diagnosis(replace(diagnosis.evaluation, curves=curves), diagnosis.point).margin == diagnosis.margin


def test_advice_follows_the_figures_and_its_commands_parse(diagnosis):
    def titles(history):
        return {own.title: own for own in advice.select_advice(diagnosis, history, RUN, count=9)}

    rising = {'coco/bbox_mAP': {1: 0.0, 2: 0.1, 3: 0.6}}
    first = next(iter(titles(rising).values()))
    args = parse(shlex.split(first.command)[1:])
    assert (args.config, args.epochs, args.work_dir) == ('my run/it.py', 12, 'my run_longer')
    assert first.title not in titles({'coco/bbox_mAP': {1: 0.3, 2: 0.3, 3: 0.3}})
    overfitting = titles({**rising, 'val_loss': {1: 2.0, 2: 1.0, 3: 1.5}})
    assert first.title not in overfitting
    errors = np.add(*diagnosis.errors_by_image)
    assert overfitting['Label more images like these'].files[0] == f'{errors.argmax()}.png'
    assert len(advice.select_advice(diagnosis, {}, None)) == 3
