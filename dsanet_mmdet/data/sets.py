"""From the data flags to one COCO file for training and one for validation."""

import hashlib
from collections.abc import Container
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dsanet_mmdet.data import conversion
from dsanet_mmdet.data.conversion import UNSPLIT
from dsanet_mmdet.data.formats import FORMATS, coco
from dsanet_mmdet.data.formats.tree import FileTree
from dsanet_mmdet.data.holdout import select_holdout
from dsanet_mmdet.data.reader import read_annotations, read_split
from dsanet_mmdet.data.splits import NamedData, SplitPaths, parse_split_name
from dsanet_mmdet.errors import UserError, format_truncated

Files = dict[str, list[SplitPaths]]  # By split

COCO_2017 = {name: (f'annotations/instances_{name}2017.json', f'{name}2017') for name in ('train', 'val')}
MIN_DOMINANCE_RATIO = 4  # Times as many label files as any other format has


class Data(NamedTuple):
    splits: dict[str, SplitPaths]  # 'train' and 'val'
    notes: list[str]  # What was found and done, in words
    held_out: list[str]  # A checksum for each set of which a part was held out


def open_data(named: NamedData, needs_training: bool = True, held_out_before: Container[str] | None = None) -> Data:
    """Return the training and validation files for the data flags `named`.

    Without a validation split, images are held out.

    Args:
        held_out_before: For testing a model, its `held_out`. Any other set without a split is then used is_used_whole.
    """
    data = Data({}, [], [])
    sets = {path: _open_set(FileTree.from_path(path), named.format, data.notes) for path in dict.fromkeys(named.sets)}
    if any(paths.is_class_directories for files in sets.values() for paths in files.get('train', ())) and len(sets) > 1:
        raise UserError('Class directories take just one --data.')
    parts: dict[str, list[Any]] = {'train': [], 'val': []}
    for path, files in sets.items():
        train, val = _select_train_and_val(files, data.notes)
        if not train and needs_training and not named.train_ann:
            raise UserError(
                f'{path} has no training split. To split its labels, pass their file or directory to --data.'
            )
        if val or named.val_ann:
            parts['train'] += train
            parts['val'] += val
        else:
            _hold_out_images(
                train,
                parts,
                data,
                is_used_whole=lambda checksum: held_out_before is not None and checksum not in held_out_before,
            )
    if sum(map(len, parts.values())) and all(
        len(sources) <= 1 and all(isinstance(one, SplitPaths) for one in sources) for sources in parts.values()
    ):
        data.splits.update({name: sources[0] for name, sources in parts.items() if sources})
    elif sets:
        data.splits.update(_combine_datasets(parts, ' + '.join(map(str, sets))))
    for name, given in (('train', (named.train_ann, named.train_images)), ('val', (named.val_ann, named.val_images))):
        if any(given):
            labels, images = (new or old for new, old in zip(given, data.splits.get(name, (None, None)), strict=True))
            if labels is None or images is None:
                raise UserError(f'--{name}-ann and --{name}-images go together. Pass both.')
            data.splits[name] = _open_pair(labels, images, named.format, data.notes)
    return data


def _open_set(tree: FileTree, chosen: str | None, notes: list[str]) -> Files:
    where = tree.only or tree.root
    standard_paths = {name: SplitPaths(*(where / part for part in parts)) for name, parts in COCO_2017.items()}
    if chosen in (None, 'coco') and all(
        paths.exist for paths in standard_paths.values()
    ):  # No need to list 100,000 images
        notes.append(f'{where} is in the format COCO.')
        return {name: [paths] for name, paths in standard_paths.items()}
    detected = {
        name: label_set for name, kind in FORMATS.items() if chosen in (None, name) and (label_set := kind.find(tree))
    }
    if not detected:
        return _open_class_directories(tree)
    name = _select_format(detected, where)
    others = f' Its {format_truncated(FORMATS[other].TITLE for other in detected if other != name)} files are not used.'
    notes.append(f'{where} is in the format {FORMATS[name].TITLE}.{others if len(detected) > 1 else ""}')
    if not isinstance(label_set := detected[name], coco.CocoFiles):
        files = conversion.convert_labels(label_set, tree.images, f'{where} ({FORMATS[name].TITLE})')
        if not files:
            raise UserError(f'{where} has no labelled image. Check that the export has both labels and images.')
        return {split: [paths] for split, paths in files.items()}
    by_split: dict[str, list[str]] = {}
    for file in label_set.files:
        by_split.setdefault(label_set.infer_split(file) or UNSPLIT, []).append(file)
    return {split: [label_set.get_split_paths(file) for file in files] for split, files in by_split.items()}


def _select_format(detected: dict[str, Any], where: Path) -> str:
    declared = [name for name, label_set in detected.items() if label_set.is_declared]
    # The COCO layouts that name their splits are as deliberate as a YAML file.
    declared += (
        ['coco'] if 'coco' in detected and 'train' in map(detected['coco'].infer_split, detected['coco'].files) else []
    )
    largest, *others = sorted(detected, key=lambda name: -len(detected[name].files))
    per_image = all(name in ('yolo', 'voc', 'labelme') for name in detected)
    if (
        len(declared) == 1
        or not others
        or (per_image and len(detected[largest].files) >= MIN_DOMINANCE_RATIO * len(detected[others[0]].files))
    ):
        return (declared or [largest])[0]
    choices = ' or '.join(f'--data-format {name}' for name in detected)
    raise UserError(f'{where} has labels in several formats. Choose one with {choices}.')


def _open_class_directories(tree: FileTree) -> Files:
    if tree.only and tree.only.suffix == '.json':
        read_annotations(tree.only)  # Says what the file holds.
    directories = [] if tree.only else sorted(path for path in tree.root.iterdir() if path.is_dir())
    files = {split: [SplitPaths(path, path)] for path in directories[::-1] if (split := parse_split_name(path.name))}
    if len(files) > 1 and 'train' in files and any(path.is_dir() for path in files['train'][0].images.iterdir()):
        return files
    raise UserError(
        f'--data {tree.only or tree.root} has no labels in a known format. It takes a directory, a data.yaml or an '
        f'annotation file in one of these: {", ".join(kind.TITLE for kind in FORMATS.values())}. A classifier takes '
        'train/CLASS/ and val/CLASS/ (or test/CLASS/).'
    )


def _select_train_and_val(files: Files, notes: list[str]) -> tuple[list[SplitPaths], list[SplitPaths]]:
    train, val = 'train' if 'train' in files else UNSPLIT, 'val' if 'val' in files else 'test'
    if val == 'test' and val in files:
        notes.append('It has no validation split, so its test split serves as that.')
    for name in sorted(files.keys() - {train, val}):
        titles = format_truncated(
            paths.images
            if paths.is_class_directories
            else read_annotations(paths.annotations).title or paths.annotations
            for paths in files[name]
        )
        notes.append(f'Not used, because it is neither the training nor the validation split: {titles}')
    return files.get(train, []), files.get(val, [])


def _hold_out_images(files: list[SplitPaths], parts: dict[str, list], data: Data, is_used_whole: Any) -> None:
    splits = [read_split(*paths) for paths in files]
    sizes = np.sort(np.concatenate([split.files.stamps[:, 0] for split in splits]))
    if is_used_whole(checksum := hashlib.sha256(sizes.tobytes()).hexdigest()[:16]):
        data.notes.append('It has no validation split, so all of it is tested on.')
        parts['val'] += files
        return
    masks = select_holdout(splits)
    for name, side in (('train', False), ('val', True)):
        parts[name] += [(split, np.flatnonzero(mask == side)) for split, mask in zip(splits, masks, strict=True)]
    data.held_out.append(checksum)
    data.notes.append(
        f'It has no validation split, so {sum(map(np.sum, masks)):,} of its {len(sizes):,} images are held out.'
    )


def _combine_datasets(parts: dict[str, list], origin: str) -> dict[str, SplitPaths]:
    def attach_rows(part: Any) -> conversion.Part:
        return (split := read_split(*part), np.arange(len(split))) if isinstance(part, SplitPaths) else part

    read = {name: list(map(attach_rows, sources)) for name, sources in parts.items() if sources}
    classes = [
        name for sources in read.values() for split, _ in sources for name in split.annotations.class_names.tolist()
    ]
    return conversion.combine_splits(read, list(dict.fromkeys(classes)), origin)


def _open_pair(labels: Path, images: Path, chosen: str | None, notes: list[str]) -> SplitPaths:
    if labels == images and chosen is None and not any(images.glob('*.*')):
        return SplitPaths(labels, images)  # Class directories
    tree = FileTree(labels if labels.is_dir() else labels.parent, labels, images)
    if not labels.exists() or (labels.is_file() and labels.suffix != '.xml' and not FORMATS['label-studio'].find(tree)):
        return SplitPaths(labels, images)
    files = [paths for sources in _open_set(tree, chosen, notes).values() for paths in sources]
    return files[0] if len(files) == 1 else _combine_datasets({'all': files}, str(labels))['all']
