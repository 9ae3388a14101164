"""Python 3.14 removed `pkgutil.find_loader`, which mmengine and mmcv call to detect compiled ops.

Only those two modules get a replacement, and `pkgutil` itself stays as it is. Can go when both call
`importlib.util.find_spec`.
"""

from importlib.abc import Loader
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace


def find_loader(module_name: str) -> Loader | None:
    spec = find_spec(module_name)
    return spec.loader if spec else None


def supply_find_loader(module: ModuleType) -> None:
    """Replace the global `pkgutil` of `module`, which uses nothing else from it."""
    if hasattr(module, 'pkgutil') and not hasattr(module.pkgutil, 'find_loader'):
        module.pkgutil = SimpleNamespace(find_loader=find_loader)  # type: ignore[attr-defined]
