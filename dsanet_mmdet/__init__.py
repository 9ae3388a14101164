"""DSANet, its confidence-aware RetinaNet head and SPANet, as an MMDetection plugin.

Importing this package loads neither torch nor OpenMMLab, so `dsanet --help` is instant and `dsanet doctor`
runs in a broken environment. The repairs and registrations below take effect as those libraries are imported.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dsanet_mmdet import compat, registration

if TYPE_CHECKING:
    from dsanet_mmdet.inference.detector import Detections, Detector

__all__ = ['Detections', 'Detector']
__version__ = '0.3.0'

compat.install()
registration.install()


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module('dsanet_mmdet.inference.detector'), name)
    raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
