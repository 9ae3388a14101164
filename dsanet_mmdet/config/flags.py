"""The command-line options that modify a config, under the names of their flags."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from dsanet_mmdet.data.splits import NamedData, SplitPaths


@dataclass(frozen=True)
class Flags:
    data: NamedData = NamedData()  # noqa: RUF009  It is a tuple.
    splits: Mapping[str, SplitPaths] = field(default_factory=dict)  # Its 'train' and 'val' files, once it is opened
    work_dir: str | None = None
    launcher: str | None = None
    precision: str | None = None
    batch_size: int | None = None
    image_size: tuple[int, int] | None = None
    max_detections: int | None = None
    # For training
    epochs: int | None = None
    minutes: float | None = None
    patience: int | None = None
    backbone: str | None = None
    accumulate: int | None = None
    auto_scale_lr: bool = False
    compile: bool = False
    pretrained: str | None = None
    seed: int | None = None
    resume: str | None = None  # A checkpoint, or 'auto' for the run's latest
    overwrite: bool = False
    # For testing
    tile: tuple[int, int] | Literal['off'] | None = None
    tta: bool = False
    show: bool = False
    show_dir: str | None = None
    wait_time: float = 2
