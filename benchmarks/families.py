"""Takes one config of each of mmdet's model families through `dsanet train`, stock and with our parts.

Each run makes one training step on two generated images and then predicts on two, from random weights and at a reduced
image size. It prints a Markdown table. `families.txt` lists the configs.
"""

import argparse
import json
import multiprocessing
import os
import pickle
import re
import shutil
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from mmengine.config import Config
from PIL import Image

from benchmarks import inputs
from benchmarks.measuring import print_table
from dsanet_mmdet.cli import main as run_dsanet
from dsanet_mmdet.cli.failures import hide_upstream_deprecations
from dsanet_mmdet.config import parts, upgrade
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.nested import get_type_name, iter_sections
from dsanet_mmdet.runs.config_files import format_config
from dsanet_mmdet.runs.zoo import find_mmdet_directory
from dsanet_mmdet.runtime.process import count_available_cores

CONFIG_NAMES = {name.partition('/')[0]: name for name in Path(__file__).with_suffix('.txt').read_text().split()}
OTHER_DIRECTORIES = {
    'shared settings': '_base_ common',
    'other datasets': 'cityscapes deepfashion dsdl lvis objects365 openimages pascal_voc v3det wider_face',
    'panoptic segmentation': 'maskformer panoptic_fpn',
    'tracking': 'bytetrack deepsort mask2former_vis masktrack_rcnn ocsort qdtrack reid sort strongsort',
}
NON_COCO_FAMILIES = ('crowddet', 'seesaw_loss')  # Their models run on a COCO-format set with one class.
MAX_SIDE = 384
PASSED, NO_PART_FITS = 'Passes', 'No part fits'


class Outcome(NamedTuple):
    text: str
    is_crash: bool = False  # A traceback, or an error after training has begun


def write_datasets(root: Path) -> None:
    """Write every file that the configs read under `root`: COCO, its stuff maps, proposals and unlabelled splits."""
    inputs.write_photos(root / 'one_class', 2, class_count=1)
    inputs.write_photos(coco := root / 'coco', 2)
    random = np.random.default_rng(0)
    for directory in ('stuffthingmaps/train2017', 'proposals', 'semi_anns'):
        (coco / directory).mkdir(parents=True)
    for index, size in enumerate(inputs.COCO_SIZES[:2]):
        Image.new('L', size, index).save(coco / f'stuffthingmaps/train2017/{index}.png')
    for split in ('train', 'val'):
        boxes = inputs.sample_boxes(random, 64, 640, 427).astype(np.float32)
        proposals = dict(bboxes=np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]), scores=np.ones(64, np.float32))
        by_image = {f'{split}2017/{index}.jpg': proposals for index in range(2)}
        (coco / f'proposals/rpn_r50_fpn_1x_{split}2017.pkl').write_bytes(pickle.dumps(by_image))
    for suffix in ('', '-unlabeled'):
        labels = coco / 'annotations/instances_train2017.json'
        shutil.copy(labels, coco / f'semi_anns/instances_train2017.1@10{suffix}.json')


def create_small_config(family: str) -> Config:
    """Return the family's config, reduced to one step without pretrained weights."""
    cfg = inputs.load_stock_config(f'{CONFIG_NAMES[family]}.py')
    cfg.load_from = cfg.default_hooks.checkpoint = None
    for section in iter_sections(cfg.model):
        if isinstance(section.get('teacher_config'), str):
            section['teacher_config'] = str(find_mmdet_directory() / section['teacher_config'])
        is_pretrained = any('checkpoint' in entry for entry in iter_sections(section.get('init_cfg')))
        section.update({'init_cfg': None} if is_pretrained else {})
        section.update({key: None for key in ('pretrained', 'teacher_ckpt') if isinstance(section.get(key), str)})
        section.update({'pretrained': False} if section.get('pretrained') else {})  # timm's
        section.update({'score_thr': 0.0} if 'score_thr' in section else {})  # Random weights must still reach NMS.
        section.update({'max_per_img': 10} if 'nms' in section and section.get('max_per_img') == 100 else {})
        # RoI heads are slow on a CPU.
        section.update({'num': 32} if section.get('add_gt_as_proposals') and section.get('num') == 512 else {})
    for proposals in filter(None, ((cfg.model.get('test_cfg') or {}).get('rpn'),)):
        proposals['max_per_img'] = 50
    for section in iter_sections([cfg.model, cfg.train_dataloader]):  # Large-scale jitter crops and pads to this size.
        section.update({key: (MAX_SIDE, MAX_SIDE) for key, value in section.items() if value == (1024, 1024)})
    for step in iter_sections([cfg.train_dataloader, cfg.val_dataloader]):
        if re.fullmatch('(Random|RandomChoice)?Resize', get_type_name(step)) and step.get('keep_ratio'):
            step.update({key: _limit_scale(step[key]) for key in ('scale', 'scales') if step.get(key)})
        step.update({'times': 1} if get_type_name(step) == 'RepeatDataset' else {})
    for loader in (cfg.train_dataloader, cfg.val_dataloader):
        loader.update(batch_size=2 if loader is cfg.train_dataloader else 1, num_workers=0)
    if 'source_ratio' in cfg.train_dataloader.sampler:
        cfg.train_dataloader.sampler.update(batch_size=2, source_ratio=[1, 1])
    cfg.train_cfg.update({key: 1 for key in ('max_epochs', 'max_iters') if key in cfg.train_cfg})
    cfg.default_hooks.logger.interval = 1
    cfg.optim_wrapper.clip_grad = dict(max_norm=0.1)  # Random weights under frozen norms would diverge.
    if family in NON_COCO_FAMILIES:
        for dataset in parts.find_datasets(cfg):
            if 'ann_file' in dataset:
                dataset['type'] = 'CocoDataset'
        cfg.val_evaluator = cfg.test_evaluator = dict(type='CocoMetric', ann_file='replaced by --data')
    return cfg


def _limit_scale(scale: tuple | list) -> tuple | list:
    """Shrink a (width, height), or each of a list, by the factor that takes 1333 pixels to `MAX_SIDE`."""
    if isinstance(scale[0], int):
        return tuple(32 * round(side * MAX_SIDE / 1333 / 32) for side in scale) if max(scale) > 1024 else scale
    return list(map(_limit_scale, scale))


def run_family(family: str, adds_parts: bool, directory: Path, precision: str) -> Outcome:
    """Train in `directory`, which holds `data/`. The calling process must be a disposable one."""
    name = f'{family}_{"parts" if adds_parts else "stock"}'
    os.chdir(directory)
    log_path = Path(f'{name}.log')
    with log_path.open('w') as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    hide_upstream_deprecations()
    cfg = create_small_config(family)
    try:
        cfg = upgrade.add_parts(cfg, attention={})[0] if adds_parts else cfg
    except UserError:
        return Outcome(NO_PART_FITS)
    shutil.rmtree(name, ignore_errors=True)  # An earlier result must not count.
    Path(f'{name}.py').write_text(format_config(cfg, is_tidy=False))
    flags = ['--work-dir', name, '--seed', '0', '--precision', precision]
    flags += ['--data', 'data/one_class'] if family in NON_COCO_FAMILIES else []
    try:
        exit_status = run_dsanet(['train', f'{name}.py', *flags])
    except Exception as error:
        traceback.print_exc()
        return Outcome(f'Crashes: {type(error).__name__}: {str(error)[:200]}', is_crash=True)
    sys.stdout.flush()
    output = log_path.read_text()
    has_trained = bool(re.search(r'\(train\).* loss: ', output))
    if exit_status:
        message = output.rpartition('error: ')[2].strip().partition('. ')[0]
        return Outcome(f'{"Fails after" if has_trained else "Stops before"} training: {message}', has_trained)
    if not has_trained or not json.loads(Path(name, 'metrics.json').read_bytes()):
        return Outcome('Ends without a loss or without metrics', is_crash=True)
    return Outcome(PASSED)


def main() -> int:
    parser = argparse.ArgumentParser(prog='python -m benchmarks.families', description=__doc__)
    parser.add_argument('families', nargs='*', metavar='FAMILY', help='directories of mmdet/configs (default: all)')
    parser.add_argument('--work-dir', type=Path, default=Path('work_dirs/families'), help='for the logs (%(default)s)')
    parser.add_argument('--jobs', type=int, default=count_available_cores(), help='runs at a time (%(default)s)')
    parser.add_argument('--precision', default='auto', help='as for `dsanet train` (%(default)s)')
    args = parser.parse_args()
    if unknown := set(args.families).difference(CONFIG_NAMES):
        parser.error(f'no such family: {", ".join(sorted(unknown))}')
    families, directory = args.families or list(CONFIG_NAMES), args.work_dir.absolute()
    if not (directory / 'data').exists():
        write_datasets(directory / 'data')
    os.environ.update(OMP_NUM_THREADS='1', PYTORCH_NVML_BASED_CUDA_CHECK='1', DSANET_CACHE=str(directory / 'cache'))
    context = multiprocessing.get_context('forkserver')
    context.set_forkserver_preload(['__main__', 'dsanet_mmdet.training.jobs', 'mmdet.engine'])
    with ProcessPoolExecutor(args.jobs, context, max_tasks_per_child=1) as pool:
        runs = {
            (family, adds_parts): pool.submit(run_family, family, adds_parts, directory, args.precision)
            for family, adds_parts in product(families, (False, True))
        }
        outcomes = {}
        for run, future in runs.items():
            outcomes[run] = future.result()
            print(*run, outcomes[run].text, file=sys.stderr)
    rows = [
        [family, f'`{Path(CONFIG_NAMES[family]).name}`', outcomes[family, False].text, outcomes[family, True].text]
        for family in families
    ]
    passed_count = sum(outcomes[family, False].text == PASSED for family in families)
    print_table(f'{passed_count} of {len(families)} pass', ['Family', 'Config', 'Stock', 'With our parts'], rows)
    return int(any(outcome.is_crash for outcome in outcomes.values()))


if __name__ == '__main__':
    sys.exit(main())
