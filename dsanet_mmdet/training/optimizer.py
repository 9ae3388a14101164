"""One optimizer step: loss scaling for fp16, and a batch that goes through in several parts."""

from typing import Any

import torch
from mmengine.device import get_device
from mmengine.optim import OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS
from torch import Tensor


@OPTIM_WRAPPERS.register_module()
class ScalingOptimWrapper(OptimWrapper):
    """Replaces `AmpOptimWrapper`, which refuses the CPU and would run the losses under autocast too.

    Args:
        scales_loss: Dynamic loss scaling, for fp16. A step whose gradients overflow is skipped.
    """

    def __init__(self, scales_loss: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.scaler = torch.amp.GradScaler(get_device() if scales_loss else 'cpu', enabled=scales_loss)
        self.batch_fraction = 1.0
        self.ends_batch = True
        self.grad_norm: Tensor | None = None

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        self.scaler.scale(loss * self.batch_fraction).backward(**kwargs)
        self._inner_count += self.ends_batch

    def should_update(self) -> bool:
        return self.ends_batch and super().should_update()

    def should_sync(self) -> bool:
        return self.ends_batch and super().should_sync()

    def step(self, **kwargs: Any) -> None:
        if self.clip_grad_kwargs:
            self.scaler.unscale_(self.optimizer)
            # Kept as a tensor, where mmengine's own logging of it would make the host wait.
            weights = [weight for group in self.optimizer.param_groups for weight in group['params']]
            self.grad_norm = self.clip_func(weights, **self.clip_grad_kwargs)
        self.scaler.step(self.optimizer, **kwargs)
        self.scaler.update()

    def state_dict(self) -> dict:
        return {**super().state_dict(), 'loss_scaler': self.scaler.state_dict()}

    def load_state_dict(self, state_dict: dict) -> None:
        if scaler_state := state_dict.pop('loss_scaler', None):
            self.scaler.load_state_dict(scaler_state)
        super().load_state_dict(state_dict)
        # Fused kernels walk a weight and its state together in memory order, and stock's is not channels-last.
        for weight, state in self.optimizer.state.items():
            for name, value in state.items():
                if isinstance(value, Tensor) and value.dim() == 4 and value.shape == weight.shape:
                    state[name] = torch.empty_like(weight).copy_(value)
