import json

import pytest
from mmengine.config import Config
from PIL import Image

from dsanet_mmdet.config import parts, schedule, sizes
from dsanet_mmdet.config.facts import DataFacts
from dsanet_mmdet.config.flags import Flags
from dsanet_mmdet.data.reader import read_classes, read_split
from dsanet_mmdet.data.splits import SplitPaths
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.nested import iter_sections
from dsanet_mmdet.runs.config_files import format_config, load_config
from dsanet_mmdet.runtime.devices import Devices
from tests.helpers import ROOT, read_metrics, read_scalars, resolve_config, run_dsanet, write_tiny_config

FINETUNE = 'dsanet-conf_r18_fpn_finetune'
AUTO = """
auto_defaults = dict(scale=(64, 64), max_epochs=3)
train_cfg['max_epochs'] = train_pipeline[2].scale = test_pipeline[1].scale = 'auto'
"""


def resolve_on_data(directory, size=(64, 64), sides_by_class=([30],), options=None, config=FINETUNE, **flags):
    Image.new('L', size).save(directory / 'a.png')
    boxes = [(label, side) for label, sides in enumerate(sides_by_class, 1) for side in sides]
    document = {
        'images': [dict(id=1, file_name='a.png')],
        'categories': [dict(id=label, name=f'class {label}') for label in range(1, len(sides_by_class) + 1)],
        'annotations': [
            dict(image_id=1, category_id=label, bbox=[n / 999, 2, side, side]) for n, (label, side) in enumerate(boxes)
        ],
    }
    (directory / 'a.json').write_text(json.dumps(document))
    paths = SplitPaths(directory / 'a.json', directory)
    facts = DataFacts(read_classes(paths), [read_split(*paths)])
    return resolve_config(
        load_config(config, options), Flags(splits={'train': paths, 'val': paths}, **flags), facts, Devices()
    )


def get_scales(cfg):
    return [tuple(step['scale']) for step in parts.find_steps(cfg) if 'scale' in step]


@pytest.mark.parametrize(
    ('size', 'sides_by_class', 'expected'),
    [
        ((1664, 1280), [[400]], (416, 320)),
        ((1280, 1664), [[64]], (832, 640)),  # They are then 32 pixels wide.
        ((1664, 1280), [[400] * 50, [64], [64]], (832, 640)),  # Rare classes count.
        ((1664, 1280), [[4], [4], [1109], [1109]], (640, 480)),  # Large ones must fit in a crop.
        ((624, 480), [[9]], (640, 480)),  # The images' own size
        ((64, 64), [[30]], (320, 256)),  # Tiny images are enlarged.
    ],
)
def test_the_size_follows_the_objects_and_the_images(tmp_path, size, sides_by_class, expected):
    cfg, fitted, _ = resolve_on_data(tmp_path, size, sides_by_class)
    assert fitted == ['54 epochs', 'images within {}x{}'.format(*expected)]
    assert get_scales(cfg) == [expected] * 3


@pytest.mark.parametrize(('size', 'side', 'zoom'), [((4000, 3000), 40, 0.6), ((4000, 3000), 12, 1), ((900, 700), 4, 4)])
def test_small_objects_in_large_images_are_seen_in_tiles(tmp_path, size, side, zoom):
    cfg = resolve_on_data(tmp_path, size, [[side]]).cfg
    ranges = [step['zoom_range'] for step in parts.find_steps(cfg) if 'scale' in step]
    assert ranges == [pytest.approx((zoom, zoom), rel=0.04)] * 3
    assert cfg.viewing.tile == (832, 832)


def test_objects_that_no_anchor_could_match_are_refused_with_a_size(tmp_path):
    with pytest.raises(UserError, match=r'too small.*--image-size \d+x\d+'):
        resolve_on_data(tmp_path, (4000, 3000), [[20]], config='dsanet_r50_fpn_1x_coco')


@pytest.mark.parametrize(
    ('count', 'options', 'limit', 'evaluated'),
    [(93, {}, 100, None), (250, {}, 400, (1, 10, 100, 400)), (250, {'model.test_cfg.max_per_img': 50}, 50, None)],
)
def test_the_limit_on_detections_follows_the_data(tmp_path, count, options, limit, evaluated):
    cfg = resolve_on_data(tmp_path, sides_by_class=[[30] * count], options=options).cfg
    assert (cfg.model.test_cfg.max_per_img, cfg.val_evaluator.get('proposal_nums')) == (limit, evaluated)


def test_the_final_config_is_final(tmp_path):
    first = resolve_on_data(tmp_path, batch_size=8, seed=3).cfg
    (tmp_path / 'stored.py').write_text(format_config(first))
    again = resolve_on_data(tmp_path, (64, 64), [[9]], config=tmp_path / 'stored.py')
    assert again.fitted == []
    assert format_config(again.cfg) == format_config(first).replace('largest_object=120', 'largest_object=36')
    assert 'auto' not in map(
        str, (value for section in iter_sections(again.cfg.to_dict()) for value in section.values())
    )


def test_resolving_changes_no_input_and_reads_no_environment(monkeypatch):
    config = load_config(FINETUNE)
    before, first = (
        config.to_dict(),
        resolve_config(config, Flags(epochs=2), DataFacts(), Devices('cuda', 2, 4, 'bf16')),
    )
    monkeypatch.setenv('WORLD_SIZE', '4')
    again = resolve_config(load_config(FINETUNE), Flags(epochs=2), DataFacts(), Devices('cuda', 2, 4, 'bf16'))
    assert config.to_dict() == before
    assert again.cfg.to_dict() == first.cfg.to_dict()
    assert (first.cfg.train_dataloader.batch_size, first.cfg.precision) == (2, 'bf16')


def test_the_epochs_fall_with_the_root_of_the_data():
    assert [schedule.fit_epoch_count(18, images) for images in (5, 50, 200, 1800, 10**7)] == [54, 36, 18, 6, 1]


def test_what_the_user_sets_is_kept_even_if_it_equals_the_default(tmp_path):
    options = {'train_cfg.max_epochs': 18, 'train_dataloader.dataset.pipeline.2.scale': (416, 320)}
    (tmp_path / 'mine.py').write_text(
        f'_base_ = {str(ROOT / f"configs/{FINETUNE}.py")!r}\ntrain_cfg = dict(max_epochs=18)\n'
        '_base_.train_dataloader.dataset.pipeline[2].scale = (416, 320)'
    )
    for cfg, fitted, _ in [
        resolve_on_data(tmp_path, options=options),
        resolve_on_data(tmp_path, epochs=18, image_size=(416, 320)),
        resolve_on_data(tmp_path, config=tmp_path / 'mine.py'),
        resolve_on_data(tmp_path, options={'fit_to_data': None}),
    ]:
        assert (fitted, cfg.train_cfg.max_epochs, get_scales(cfg)) == ([], 18, [(416, 320)] * 3)


def test_milestones_stretch_with_fitted_epochs(scenes, tmp_path):
    steps = "param_scheduler = [dict(type='MultiStepLR', milestones=[2], gamma=0.1)]\nfit_to_data = dict()"
    config = write_tiny_config(tmp_path / 'steps.py', f"{AUTO}\n{steps}\ntrain_cfg['val_interval'] = 99")
    run_dsanet('train', config, '--data', scenes, '--work-dir', tmp_path, '--image-size', 64).assert_success('9 epochs')
    assert read_scalars(tmp_path, 'lr') == pytest.approx([3e-3] * 18 + [3e-4] * 9)


@pytest.mark.parametrize('step', [dict(scale=[(640, 480), (1333, 800)]), dict(scales=[(640, 480)])])
def test_one_size_is_not_forced_on_a_multi_scale_pipeline(step):
    pipelines = dict(train=step, val=dict(scale=(1333, 800)))
    cfg = Config({f'{loop}_dataloader': dict(dataset=dict(pipeline=[entry])) for loop, entry in pipelines.items()})
    with pytest.raises(UserError, match='one scale'):
        sizes.force_scale(cfg, (320, 320))


def test_testing_under_the_unfitted_config_repeats_the_run(tiny, scenes, tmp_path):
    config = write_tiny_config(tmp_path / 'fit.py', AUTO)
    run_dsanet('train', config, '--data', scenes, '--work-dir', tmp_path / 'run').assert_success(
        '9 epochs and', '320x320'
    )
    run_dsanet(
        'test', config, tmp_path / 'run/epoch_9.pth', '--data', scenes, '--work-dir', tmp_path / 'test'
    ).assert_success()
    assert read_metrics(tmp_path / 'test') == read_metrics(tmp_path / 'run')
    assert read_metrics(tmp_path / 'run')['coco/bbox_mAP_50'] > 0
    run_dsanet('test', tiny, tmp_path / 'run', '--data', scenes).assert_success('was trained for (320, 320)')
