"""Every place where a command writes, renames or deletes, with a file of the user's planted there."""

import json
import os
import shutil
import signal
import time

import pytest
from PIL import Image

from dsanet_mmdet.output_directory import OutputDirectory
from dsanet_mmdet.runs.run_directory import RunDirectory
from tests.helpers import read_metrics, run_dsanet, start_dsanet, write_tiny_config

IN_A_RUN = ['epoch_1.pth', 'best_coco_bbox_mAP_epoch_1.pth', 'keep_epoch_3.pth', 'last_checkpoint', 'metrics.json']
IN_A_RUN += ['report.html', 'results.bbox.json', '.lock', '.notes.partial', '.metrics.json.partial']


def write_user_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(f'my {name}')
    return read_contents(directory, *names)


def read_contents(directory, *names):
    return {name: (directory / name).read_bytes() for name in names}


def test_training_overwriting_and_testing_in_the_users_own_directory(scenes, tmp_path):
    write_tiny_config(tmp_path / 'mine.py')
    user_files = write_user_files(tmp_path, *IN_A_RUN) | read_contents(tmp_path, 'mine.py')
    command = ['train', 'mine.py', '--data', scenes, '--work-dir', '.', '--epochs', 2]
    command += ['--cfg-options', 'default_hooks.checkpoint.max_keep_ckpts=1']
    run_dsanet(*command, cwd=tmp_path).assert_success('the new file is metrics_2.json', 'the new file is mine_2.py')
    run_dsanet(*command, '--overwrite', cwd=tmp_path).assert_success()
    run_dsanet('train', '--resume', '.', '--epochs', 3, cwd=tmp_path).assert_success('resumed epoch: 2')
    run_dsanet('test', '.', cwd=tmp_path).assert_success()
    assert read_contents(tmp_path, *user_files) == user_files
    assert RunDirectory(tmp_path).find_latest_checkpoint() == tmp_path / 'epoch_3.pth'
    assert len(RunDirectory(tmp_path).read_metrics()) == 12


def test_overwriting_spares_inputs_copies_and_edited_files(finished_run, tiny, scenes, tmp_path):
    directory = shutil.copytree(finished_run, tmp_path / 'run')
    shutil.copy(directory / 'epoch_3.pth', directory / 'keep_epoch_3.pth')
    user_files = write_user_files(directory, 'report.html') | read_contents(
        directory, 'epoch_1.pth', 'keep_epoch_3.pth'
    )
    command = ['train', tiny, '--data', scenes, '--work-dir', directory, '--epochs', 1]
    run_dsanet(*command, '--overwrite', '--cfg-options', f'load_from={directory}/epoch_1.pth').assert_success(
        'epoch_1_2.pth'
    )
    assert not list(directory.glob('epoch_[23].pth'))
    assert RunDirectory(directory).find_latest_checkpoint() == directory / 'epoch_1_2.pth'
    run_dsanet(*command, '--overwrite').assert_success()  # The earlier input has stayed the user's.
    assert read_contents(directory, *user_files) == user_files


def test_a_test_leaves_the_results_of_the_run(finished_run, scenes, tmp_path):
    directory = shutil.copytree(finished_run, tmp_path / 'run')
    before = read_contents(directory, 'metrics.json', 'report.html', 'tiny.py')
    other = ['--val-ann', scenes / 'annotations/instances_train2017.json', '--val-images', scenes / 'train2017']
    run_dsanet('test', directory, *other).assert_success('[12/12]')
    assert read_contents(directory, *before) == before
    assert read_metrics(next(directory.glob('*/metrics.json')).parent) != read_metrics(directory)


@pytest.mark.parametrize(
    'argv',
    [
        'test RUN --out mine.pkl',
        'test RUN --show-dir HERE',
        'export RUN --out mine.onnx',
        'check-data SCENES --sheet mine.jpg',
        'config dsanet_r50_fpn_1x_coco --out mine.py',
    ],
)
def test_an_output_that_the_user_names_replaces_no_file_of_theirs(finished_run, scenes, tmp_path, argv):
    user_files = write_user_files(tmp_path, 'mine.pkl', 'mine.onnx', 'mine.jpg', 'mine.py', '0001.png')
    places = {'RUN': shutil.copytree(finished_run, tmp_path / 'run'), 'SCENES': scenes, 'HERE': tmp_path}
    run_dsanet(*(places.get(word, word) for word in argv.split()), cwd=tmp_path).assert_failure(argv.split()[-2])
    assert read_contents(tmp_path, *user_files) == user_files


@pytest.mark.parametrize('name', ['sheet.jpg', 'sheet.png'])
def test_it_may_replace_an_earlier_one_of_ours(scenes, tmp_path, name):
    for _ in range(2):
        run_dsanet('check-data', scenes, '--sheet', tmp_path / name).assert_success('Saved')


def test_predicting_loses_and_skips_nothing(demo_run, tmp_path):
    photo = demo_run / 'scenes/val2017/0001.png'
    user_files = write_user_files(tmp_path, 'predictions.json')
    (tmp_path / 'pictures').mkdir()
    Image.open(photo).save(tmp_path / 'pictures/0001.jpg')
    user_files |= read_contents(tmp_path, 'pictures/0001.jpg')
    run_dsanet('predict', demo_run, '.', photo, '--out', '.', cwd=tmp_path).assert_success(
        'in 2 files: predictions_2.json'
    )
    first = read_contents(tmp_path, 'predictions_2.json', 'pictures/0001_2.jpg')
    command = ['predict', demo_run, '.', photo, '--out', '.', '--score-thr', 0.9]
    run_dsanet(*command, cwd=tmp_path).assert_success('in 2 files', 'Skipped 3 files that an earlier')
    assert read_contents(tmp_path, *user_files) == user_files
    assert read_contents(next(tmp_path.glob('superseded_*')), *first) == first != read_contents(tmp_path, *first)


def test_two_predictions_at_once_and_stopped_leave_whole_files(demo_run, tmp_path):
    command = ['predict', demo_run, demo_run / 'scenes/train2017', '--out', tmp_path / 'out']
    processes = [start_dsanet(tmp_path / f'log{number}', *command) for number in range(2)]
    while len(sizes := [path.stat().st_size for path in tmp_path.glob('out/*.json')]) < 2 or min(sizes) < 2000:
        assert all(process.is_alive() for process in processes)
        time.sleep(0.02)
    for process, number in zip(processes, (signal.SIGINT, signal.SIGKILL), strict=True):
        os.kill(process.pid, number)
        process.join(60)
    assert [len(json.loads(path.read_text())) > 5 for path in tmp_path.glob('out/*.json')] == [True, True]


def test_the_demo_and_a_comparison(tiny, scenes, tmp_path):
    user_files = write_user_files(
        tmp_path, 'scenes/val2017/0001.png', 'detections.png', 'table.md', 'tiny/seed_0/trial.json'
    )
    run_dsanet('demo', '--epochs', 1, '--work-dir', tmp_path).assert_success('detections_2.png')
    command = ['compare', tiny, '--data', scenes, '--seeds', 1, '--epochs', 1, '--work-dir', tmp_path]
    run_dsanet(*command).assert_failure('holds a run with another config')
    assert read_contents(tmp_path, *user_files) == user_files
    (tmp_path / 'tiny/seed_0/trial.json').unlink()
    run_dsanet(*command).assert_success('table_2.md')
    assert (tmp_path / 'table.md').read_bytes() == user_files['table.md']


def test_a_journal_that_a_kill_cut_short_costs_one_line(tmp_path):
    OutputDirectory(tmp_path).write_text('a', 'ours')
    with (tmp_path / '.dsanet/files.jsonl').open('a') as journal:
        journal.write('\n["b", "b')
    OutputDirectory(tmp_path).write_text('c', 'ours')
    assert OutputDirectory(tmp_path).names == {'a': 'a', 'c': 'c'}
