import json
import os
import signal
import time

import numpy as np
import pytest
import yaml

from dsanet_mmdet.evaluation.comparison import Result, format_comparison_table
from dsanet_mmdet.runs.config_files import find_config, list_shipped_configs
from dsanet_mmdet.training import published
from tests.helpers import (
    ROOT,
    read_metrics,
    read_scalars,
    run_dsanet,
    run_dsanet_in_new_interpreter,
    start_dsanet,
    write_hook_config,
    write_tiny_config,
)

WAITS_IN_EPOCH_2 = """
    def before_train_epoch(self, runner):
        if runner.epoch == 1 and not runner._resume and runner.seed == 0:
            open(runner.work_dir + '/pid', 'w').write(str(os.getpid()))
            time.sleep(300)"""


def parse_rows(table):
    return [[cell.strip() for cell in line.split('|')[1:-1]] for line in table.splitlines() if line.startswith('|')]


def test_the_table_has_means_deviations_and_differences_paired_by_seed():
    scores = {'a': [0.30, 0.32, 0.37], 'b': [0.35, 0.39], 'one seed': [0.2], 'unfinished': []}
    results = {
        name: [Result({'coco/bbox_mAP': ap}, 90, seed) for seed, ap in enumerate(aps)] for name, aps in scores.items()
    }
    assert parse_rows(format_comparison_table(results, {'b': 35.7}))[2:] == [
        ['a', '3', '33.0 ± 3.6', '', '1.5', ''],
        ['b', '2', '37.0 ± 2.8', '+6.0 ± 1.0', '1.5', '35.7'],
        ['one seed', '1', '20.0', '-10.0', '1.5', ''],
        ['unfinished', '0', '', '', '', ''],
    ]


def test_a_difference_that_rounds_to_nothing_is_not_shown_as_a_loss():
    results = {name: [Result({'coco/bbox_mAP': ap}, 90, 0)] for name, ap in {'a': 0.3001, 'b': 0.3}.items()}
    assert parse_rows(format_comparison_table(results, {}))[-1][3] == '+0.0'


def test_a_stopped_comparison_carries_on_and_then_repeats_nothing(finished_run, scenes, tmp_path):
    config, directory = write_hook_config(tmp_path / 'slow.py', WAITS_IN_EPOCH_2), tmp_path / 'runs'
    command = ['compare', config, '--data', scenes, '--seeds', 2, '--work-dir', directory]
    process, pid = start_dsanet(tmp_path / 'log', *command), directory / 'slow/seed_0/pid'
    while process.is_alive() and not (pid.exists() and pid.read_text()):
        time.sleep(0.1)
    os.kill(process.pid, signal.SIGTERM)
    process.join(60)
    assert 'Repeat the command' in (tmp_path / 'log').read_text()
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid.read_text()), 0)

    table = parse_rows(run_dsanet(*command, '--jobs', 2).assert_success('2 of 2 runs are left').output)
    runs = [directory / f'slow/seed_{seed}' for seed in (0, 1)]
    assert read_scalars(runs[0], 'loss') == read_scalars(finished_run, 'loss') != read_scalars(runs[1], 'loss')
    aps = [100 * read_metrics(run)['coco/bbox_mAP'] for run in runs]
    assert table[2][:3] == ['slow', '2', f'{np.mean(aps):.1f} ± {np.std(aps, ddof=1):.1f}']
    assert (
        parse_rows(run_dsanet_in_new_interpreter(*command).assert_success('0 of 2 runs').output)
        == table
        == parse_rows((directory / 'table.md').read_text())
    )

    run_dsanet(*command, '--epochs', 2).assert_failure('other flags')
    config.write_text(config.read_text() + '\nprecision = "bf16"')
    run_dsanet(*command).assert_failure('another config')


def test_a_failed_run_is_named_and_the_others_go_on(tiny, scenes, tmp_path):
    broken = write_tiny_config(tmp_path / 'broken.py', "model['neck']['levels'] = [7]")
    command = ['compare', broken, tiny, '--data', scenes, '--seeds', 1, '--epochs', 1, '--work-dir', tmp_path]
    outcome = run_dsanet(*command, '--devices', 2, '--image-size', '96x64').assert_failure(
        "DSANeck's levels", '1 of 2 runs failed'
    )
    assert [row[:2] for row in parse_rows(outcome.output)[2:]] == [['broken', '0'], ['tiny', '1']]
    assert 'on 2 x ' in (tmp_path / 'tiny/seed_0/trial.log').read_text()
    assert json.loads((tmp_path / 'tiny/seed_0/trial.json').read_text())['seconds'] > 0


@pytest.mark.parametrize(
    ('argv', 'expected'),
    [
        ('TINY TINY', 'same file name'),
        ('TINY', 'images.cocodataset.org'),
        ('TINY --train-ann a --train-images b', 'needs val'),
    ],
)
def test_a_mistake_stops_it_before_any_run(tiny, argv, expected):
    run_dsanet('compare', *(tiny if word == 'TINY' else word for word in argv.split())).assert_failure(expected)


def test_published_figures_are_for_the_papers_configs_on_all_of_coco(scenes, tiny, monkeypatch):
    files = [scenes / f'annotations/instances_{split}2017.json' for split in ('train', 'val')]
    config = find_config('dsanet-conf_r50_fpn_1x_coco')
    assert published.get_published_ap(config, files) is None
    monkeypatch.setattr(published, 'COCO_2017_IMAGES', [12, 5])
    assert (published.get_published_ap(config, files), published.get_published_ap(tiny, files)) == (36.3, None)


def test_the_manual_has_the_same_published_figures():
    table = parse_rows((ROOT / 'docs/reproducing.md').read_text())
    in_manual = {
        row[2].strip('`'): row[5] for row in table if len(row) == 6 and row[2].strip('`') in list_shipped_configs()
    }
    models = yaml.safe_load((ROOT / 'configs/metafile.yml').read_text())['Models']
    listed = {entry['Config']: entry['Results'][0]['Metrics']['box AP in the paper'] for entry in models}
    assert {f'configs/{name}.py': float(ap) for name, ap in in_manual.items() if ap[:1].isdigit()} == listed
