"""Each documented command in a new interpreter, where no earlier import can hide a missing registration or repair."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from dsanet_mmdet.cli import COMMANDS
from tests.helpers import ROOT, run, run_dsanet, run_dsanet_in_new_interpreter

# A command, and some text that it prints or the pattern of a file that it writes. `tiny.py` is a config.
COMMAND_RESULTS = {
    'dsanet train tiny.py --data data --epochs 1 --work-dir new': 'new/epoch_1.pth',
    'dsanet test run --work-dir tested': 'tested/metrics.json',
    'dsanet predict run data/val2017 --out results --format yolo': 'results/predictions.json',
    'dsanet export run --out shared': 'shared/model.safetensors',
    'dsanet check-data --data data --sheet samples.jpg': 'samples.jpg',
    'dsanet config dsanet_r50_fpn_1x_coco --out mine.py': 'mine.py',
    'dsanet flops run run/epoch_1.pth dino-4scale_r50_8xb2-12e_coco --shape 256 256': '12e_coco | 256x256 | 47,',
    'dsanet mmdet confusion_matrix run/tiny.py found.pkl .': 'confusion_matrix.png',
    'dsanet mmdet tools/analysis_tools/analyze_results.py run/tiny.py found.pkl ranked --topk 1': 'ranked/bad/*.png',
    'dsanet mmdet browse_dataset run/tiny.py --output-dir samples --not-show': 'samples/0012.png',
    'dsanet mmdet test run/tiny.py run/epoch_3.pth --work-dir tested': 'coco/bbox_mAP',
    'dsanet mmdet get_flops run/tiny.py --num-images 1 --cfg-options val_dataloader.num_workers=1': 'Params: ',
}
# These are slow, and the tests named here already start a new interpreter for them.
TESTED_ELSEWHERE = {
    'compare': 'cli/test_compare.py',
    'demo': 'conftest.py',
    'doctor': 'compat/test_imports.py',
    'upgrade': 'training/test_upgrading.py',
}
WORKER_SCRIPT = """
import multiprocessing, sys
if __name__ == '__main__':
    sys.path.insert(0, sys.argv[2])
    import dsanet_mmdet
    worker = multiprocessing.get_context(sys.argv[1]).Process(target=__import__, args=('mmcv.ops',))
    worker.start()
    worker.join()
    sys.exit(worker.exitcode)
"""


@pytest.fixture(scope='module')
def project(finished_run, tiny, scenes, tmp_path_factory):
    directory = tmp_path_factory.mktemp('project')
    shutil.copytree(finished_run, directory / 'run')
    shutil.copy(tiny, directory)
    (directory / 'data').symlink_to(scenes)
    run_dsanet('test', 'run', '--out', 'found.pkl', cwd=directory).assert_success()
    return directory


@pytest.mark.parametrize(('command', 'expected'), COMMAND_RESULTS.items(), ids=[name[7:30] for name in COMMAND_RESULTS])
def test_command(project, command, expected):
    files_of_run = sorted((project / 'run').rglob('*'))
    output = run_dsanet_in_new_interpreter(*shlex.split(command)[1:], cwd=project).assert_success().output
    assert list(project.glob(expected)) if '.' in expected else expected in output, output
    assert sorted((project / 'run').rglob('*')) == files_of_run


def test_no_documented_command_is_left_out():
    text = ''.join(page.read_text() for page in (ROOT / 'README.md', *ROOT.glob('docs/*.md')))
    documented = {*COMMANDS, *re.findall(r'^dsanet mmdet (\w+)', text, re.MULTILINE)}
    tested = {Path(word).stem for command in COMMAND_RESULTS for word in command.split()[1:3]}
    assert documented - tested == TESTED_ELSEWHERE.keys()


@pytest.mark.parametrize('start_method', ['forkserver', 'spawn'])
def test_a_worker_gets_the_repairs(start_method, tmp_path):
    (tmp_path / 'script.py').write_text(WORKER_SCRIPT)
    run(sys.executable, tmp_path / 'script.py', start_method, ROOT).assert_success()
