"""mmcv-lite has no `mmcv._ext`, which `mmdet.models` needs at import. This supplies one.

Can go when mmdet imports its ops lazily, or mmcv ships wheels for current PyTorch.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, NoReturn

from dsanet_mmdet.errors import UserError

EXTENSION = 'mmcv._ext'


class MissingOpError(UserError, NotImplementedError):
    def __init__(self, op: str) -> None:
        super().__init__(
            f'{op} needs compiled mmcv, and this environment has mmcv-lite. To get full mmcv, run '
            '`pip uninstall mmcv-lite && pip install --no-build-isolation mmcv==2.1.0` (needs a C++ '
            "compiler), or use conda-forge's `mmcv` package."
        )


class FallbackExtension(ModuleType):
    """Has every op, so that imports succeed. Those that torchvision lacks fail when they are called."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith('_'):
            raise AttributeError(name)
        from dsanet_mmdet.compat.torchvision_ops import OPS

        def missing(*args: Any, **kwargs: Any) -> NoReturn:
            raise MissingOpError(f"The op '{name}'")

        return OPS.get(name, missing)


def has_compiled_ops(mmcv: ModuleType) -> bool:
    return PathFinder.find_spec(EXTENSION, mmcv.__path__) is not None


def install_fallback_ops(mmcv: ModuleType) -> None:
    if not has_compiled_ops(mmcv):
        extension = FallbackExtension(EXTENSION)
        # Without a loader, mmengine's `mmcv_full_available` still answers no.
        extension.__spec__ = ModuleSpec(EXTENSION, loader=None)
        sys.modules.setdefault(EXTENSION, extension)
