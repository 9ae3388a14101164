"""mmdet 3.3.0 reads `loss_cls` of every dense head in prediction, and `SSDHead` has none, so SSD cannot predict.

Can go when mmdet's `_predict_by_feat_single` tolerates that.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from wrapt import wrap_function_wrapper


def supply_loss_cls(ssd_head: ModuleType) -> None:
    wrap_function_wrapper(ssd_head, 'SSDHead.__init__', _initialize_with_loss_cls)


def _initialize_with_loss_cls(initialize: Callable[..., None], head: Any, args: tuple, kwargs: dict) -> None:
    initialize(*args, **kwargs)
    head.loss_cls = getattr(head, 'loss_cls', None)
