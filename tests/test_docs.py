"""The manual's snippets and names are real."""

import ast
import re
import shlex
import shutil
import sys

import pytest

from benchmarks import families
from dsanet_mmdet.cli import build_parser, parse
from dsanet_mmdet.runs.config_files import find_config, load_config
from tests.helpers import (
    ROOT,
    build,
    compute_total_loss,
    make_batch,
    read_doc_snippet,
    read_weights,
    run,
    shrink_model,
    write_tiny_config,
)

PAGES = [ROOT / 'README.md', *sorted(ROOT.glob('docs/*.md'))]


@pytest.mark.parametrize(
    ('page', 'marker'),
    [('README.md', 'retinanet'), ('docs/other-detectors.md', 'atss'), ('docs/other-detectors.md', 'faster_rcnn')],
)
def test_config_snippets_train(tmp_path, page, marker):
    (tmp_path / 'snippet.py').write_text(read_doc_snippet(page, marker))
    assert compute_total_loss(build(shrink_model(load_config(tmp_path / 'snippet.py').model)), make_batch()).isfinite()


def test_the_python_snippet_runs(demo_run, capsys):
    code = read_doc_snippet('docs/deploying.md', 'Detector').replace("'run'", repr(str(demo_run)))
    exec(code.replace('photo.jpg', str(demo_run / 'scenes/val2017/0001.png')), {})
    assert re.search('circle|square|triangle', capsys.readouterr().out)


def test_a_new_attention_gate_and_head_are_one_file_and_one_config(scenes, tmp_path):
    package = shutil.copytree(ROOT / 'dsanet_mmdet', tmp_path / 'dsanet_mmdet')
    (package / 'models/mine.py').write_text(read_doc_snippet('docs/architecture.md', 'class SharpAttention'))
    base = write_tiny_config(tmp_path / 'tiny.py')
    (tmp_path / 'mine.py').write_text(
        f'_base_ = {str(base)!r}\n' + read_doc_snippet('docs/architecture.md', 'model = ')
    )
    command = [sys.executable, '-m', 'dsanet_mmdet']  # From the working directory, and so the copy
    run(*command, 'train', 'mine.py', '--data', scenes, '--epochs', 1, cwd=tmp_path).assert_success()
    assert (read_weights(tmp_path / 'work_dirs/mine/epoch_1.pth')['backbone.layer2.0.gate.scale'] != 1).any()
    predict = ['predict', 'work_dirs/mine', scenes / 'val2017/0001.png', '--out', 'out', '--point', 9, 9]
    run(*command, *predict, cwd=tmp_path).assert_success()
    assert (tmp_path / 'out/pictures/0001_attention.jpg').is_file()


def test_commands_parse():
    blocks = ''.join(re.findall(r'```sh\n(.*?)```', ''.join(page.read_text() for page in PAGES), re.DOTALL))
    lines = re.findall(r'^(?:dsanet |python tools/)(.*)$', blocks.replace('\\\n', ''), re.MULTILINE)
    assert len(lines) > 15
    for line in lines:
        command, *words = shlex.split(re.sub(r'[][]| \.\.\.', '', line), comments=True)
        assert parse([command.removesuffix('.py'), *words]).command == command.removesuffix('.py')


def test_every_flag_in_the_manual_exists():
    commands = build_parser()._subparsers._group_actions[0].choices.values()
    known = {flag for command in commands for flag in command._option_string_actions}
    spans = re.findall(r'`((?:--|dsanet )[^`]*)`', ''.join(page.read_text() for page in PAGES))
    used = {flag for span in spans for flag in re.findall(r'--[a-z-]+', span)}
    assert len(used) > 20
    assert used - known <= {'--no-deps', '--ignore-requires-python', '--steps'}  # pip's, and the benchmark's


def test_troubleshooting_quotes_our_messages():
    nodes = (node for path in ROOT.glob('dsanet_mmdet/**/*.py') for node in ast.walk(ast.parse(path.read_text())))
    texts = '\n'.join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    ours = (ROOT / 'docs/troubleshooting.md').read_text().partition('## Data')[2].partition('## No message')[0]
    quoted = [text for cell in re.findall(r'^\| (`[^|]*)\|', ours, re.MULTILINE) for text in cell.split('`')[1::2]]
    assert len(quoted) > 20
    assert [text for text in quoted if text not in texts] == []


@pytest.mark.parametrize('page', PAGES, ids=lambda page: page.name)
def test_configs_and_links_exist(page):
    text = page.read_text()
    for name in re.findall(r'(?:dsanet|retinanet|spa)[\w-]*_(?:[12]x_coco|finetune|cifar100|imagenet(?:32)?)\b', text):
        assert any(name in stock for stock in families.CONFIG_NAMES.values()) or find_config(name).is_file()
    for link, anchor in re.findall(r'\]\((?!http)([^)#]*)#?([^)]*)', text):
        target = page.parent / link if link else page
        assert target.exists(), link
        headings = re.findall(r'^#+ (.*)', target.read_text(), re.MULTILINE) if anchor else ['']
        assert anchor in [re.sub(r'[^\w -]', '', heading).lower().replace(' ', '-') for heading in headings]
