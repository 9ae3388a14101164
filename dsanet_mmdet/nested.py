"""Traverses nested settings."""

from collections.abc import Iterator
from typing import Any


def iter_sections(config: Any) -> Iterator[dict]:
    """Yield every dict in `config`, outermost first."""
    if isinstance(config, dict):
        yield config
        config = list(config.values())
    if isinstance(config, list | tuple):
        for value in config:
            yield from iter_sections(value)


def get_type_name(section: dict) -> str:
    """Return the name of the type of `section`: 'Resize' for 'Resize', 'mmdet.Resize' and the class itself."""
    kind = section.get('type') or ''
    return getattr(kind, '__name__', kind).rpartition('.')[2]
