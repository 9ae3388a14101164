"""The one wrapper around the `forward` of a backbone, neck, head or mmcv op.

mmengine applies autocast only around a whole step, and mmdet calls some modules' `forward` past their hooks. So
running just the network in half precision takes replacing `forward` on the instance.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from mmengine.utils import apply_to
from torch import Tensor, nn

from dsanet_mmdet.errors import UserError


@dataclass
class PartRunner:
    """Calls a function of `module`, with the conversions and checks that its fields select."""

    module: nn.Module
    device_type: str
    autocast_dtype: torch.dtype | None = None  # None keeps the caller's autocast, and float32 disables it.
    contexts: Sequence[AbstractContextManager] = ()
    converts_inputs: bool = False  # To contiguous fp32
    upcasts_outputs: bool = False
    makes_outputs_contiguous: bool = False
    checks_outputs: bool = False  # That they are finite, in eval mode

    def install(self) -> None:
        # A partial of a bound method follows its module through `deepcopy`. A closure would not.
        self.module.forward = partial(self.run, self.module.forward)

    def run(self, function: Callable, *args: Any, **kwargs: Any) -> Any:
        """Return the converted outputs of `function(*args, **kwargs)`."""
        args = apply_to(args, _is_float, lambda x: x.float().contiguous()) if self.converts_inputs else args
        is_compiling = torch.compiler.is_compiling()
        if self.contexts and not is_compiling:  # The compiler fuses the calls that the contexts would batch.
            with ExitStack() as stack:
                for context in self.contexts:
                    stack.enter_context(context)
                outputs = self._call_with_autocast(function, args, kwargs)
        else:
            outputs = self._call_with_autocast(function, args, kwargs)
        if self.checks_outputs and not self.module.training and not is_compiling:
            _check_finite(outputs)
        outputs = apply_to(outputs, _is_float, Tensor.float) if self.upcasts_outputs else outputs
        return apply_to(outputs, _is_float, Tensor.contiguous) if self.makes_outputs_contiguous else outputs

    def _call_with_autocast(self, function: Callable, args: tuple, kwargs: dict) -> Any:
        if self.autocast_dtype is None:
            return function(*args, **kwargs)
        is_enabled = self.autocast_dtype != torch.float32
        with torch.autocast(self.device_type, self.autocast_dtype if is_enabled else None, is_enabled):
            return function(*args, **kwargs)


def _check_finite(outputs: Any) -> None:
    """In prediction, a score that is NaN would be read as no object."""
    tensors: list[Tensor] = []
    apply_to(outputs, _is_float, tensors.append)
    maxima = [x.detach().permute(*x.dim_order()).amax() for x in tensors if x.numel()]
    if maxima and not torch.stack(maxima).amax() < torch.inf:
        raise UserError(
            'The network gave values that are not finite, so its detections would be wrong. If it runs in fp16, pass '
            '--precision fp32. Otherwise its weights are damaged.'
        )


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
