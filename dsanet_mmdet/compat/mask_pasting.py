"""On a CPU, mmdet crashes when it pastes the mask of a box that lies wholly outside the image.

QueryInst does not clip its boxes, and so can predict one. Such a mask is pasted as on a GPU, where it comes out
empty. Can go when mmdet's `_do_paste_mask` clamps both ends of its range.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor
from wrapt import wrap_function_wrapper


def tolerate_outside_boxes(fcn_mask_head: ModuleType) -> None:
    wrap_function_wrapper(fcn_mask_head, '_do_paste_mask', _paste_masks)


def _paste_masks(paste: Callable[..., Any], instance: None, args: tuple, kwargs: dict) -> Any:
    def call(masks: Tensor, boxes: Tensor, img_h: int, img_w: int, skip_empty: bool = True) -> Any:
        if skip_empty:
            skip_empty = bool(((boxes[:, :2] < boxes.new_tensor([img_w, img_h])) & (boxes[:, 2:] > 0)).all())
        return paste(masks, boxes, img_h, img_w, skip_empty)

    return call(*args, **kwargs)
