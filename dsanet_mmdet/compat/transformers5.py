"""mmpretrain's multimodal models crash at import under transformers 5, and mmdet imports mmpretrain.

mmpretrain is told to skip them, as it does without transformers. Can go when it supports transformers 5.
"""

from importlib.metadata import version
from types import ModuleType


def disable_multimodal(dependency: ModuleType) -> None:
    if dependency.WITH_MULTIMODAL and int(version('transformers').split('.')[0]) >= 5:
        dependency.WITH_MULTIMODAL = False  # type: ignore[attr-defined]
