"""Muon (Jordan et al., 2024) for convolutions, and AdamW for the rest.

Muon makes the singular values of each update about equal, so that a short run learns rare directions as fast
as common ones. `torch.optim.Muon` takes only matrices. timm's orthogonalises whole layers in bf16, and its step took
100 times as long as this one on an AVX2 CPU.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from mmdet.registry import OPTIMIZERS
from torch import Tensor

FILTERS_PER_BLOCK = 128  # The cost for each weight grows with this.
QUINTIC = (3.4445, -4.775, 2.0315)  # a·s + b·s³ + c·s⁵ moves a singular value s in (0, 1] towards 1.
NEWTON_SCHULZ_STEPS = 3
ADAMW_UPDATE_RMS = 0.2  # Updates are scaled to it, so that one learning rate suits both rules.


@OPTIMIZERS.register_module()
class MuonAdamW(torch.optim.AdamW):
    """Takes AdamW's `lr`, `betas`, `eps` and `weight_decay`. The first beta is Muon's momentum too.

    A group with `muon=False` gets AdamW throughout. Predictors should: their filters are classes and coordinates.
    `precision` is the network's. With 'bf16', the updates are worked out in that too.
    """

    def __init__(self, params: Iterable, precision: str = 'fp32', **options: Any) -> None:
        # A fused step takes over unscaling and skipping from fp16's loss scaler, which Muon relies on.
        super().__init__(params, **{**options, 'fused': False, 'foreach': True})
        self.dtype = torch.bfloat16 if precision == 'bf16' else torch.float32

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        # mmengine gives each weight a group of its entry, and a GPU would wait for the launches of each.
        groups, merged_groups = self.param_groups, dict[str, dict]()
        for group in groups:
            settings = {name: value for name, value in group.items() if name != 'params'}
            merged_groups.setdefault(repr(settings), {**settings, 'params': []})['params'] += group['params']
        self._step_muon(
            [
                (weight, group)
                for group in merged_groups.values()
                for weight in group['params']
                if _uses_muon(weight, group)
            ]
        )
        try:
            self.param_groups = list(merged_groups.values())
            super().step()
        finally:
            self.param_groups = groups

    def _step_muon(self, pairs: list[tuple[Any, dict]]) -> None:
        if not pairs:
            return
        weights, groups = map(list, zip(*pairs, strict=True))
        for weight in (weight for weight in weights if not self.state[weight]):  # AdamW loads no state without a step.
            self.state[weight].update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
        gradients, momenta = [weight.grad for weight in weights], [self.state[weight]['momentum'] for weight in weights]
        betas = [group['betas'][0] for group in groups]
        torch._foreach_add_([self.state[weight]['step'] for weight in weights], 1)
        torch._foreach_lerp_(momenta, gradients, [1 - beta for beta in betas])
        torch._foreach_lerp_(gradients, momenta, betas)  # Nesterov's
        torch._foreach_mul_(weights, [1 - group['lr'] * group['weight_decay'] for group in groups])
        by_shape = defaultdict(list)
        for weight, group in pairs:
            rows = len(weight) if len(weight) % FILTERS_PER_BLOCK else FILTERS_PER_BLOCK
            # A CPU gains nothing from a stack that outgrows its cache.
            by_shape[rows, weight[0].numel(), id(weight) if weight.is_cpu else 0].append((weight, group['lr']))
        for (*shape, _), entry in by_shape.items():
            self._update(*map(list, zip(*entry, strict=True)), shape)  # type: ignore[call-arg]

    def _update(self, weights: list, rates: list[float], shape: list[int]) -> None:
        """Update `weights` at their `rates`. Their blocks, all of one `shape`, are orthogonalised together."""
        filters = [weight.grad.permute(0, 2, 3, 1) for weight in weights]  # Free for channels-last weights
        blocks = [entry.reshape(-1, *shape) for entry in filters]
        stacked = orthogonalize((torch.cat(blocks) if len(blocks) > 1 else blocks[0]).to(self.dtype))
        parts = stacked.to(weights[0].dtype, memory_format=torch.contiguous_format).split(
            [len(entry) for entry in blocks]
        )
        updates = [part.reshape(entry.shape).permute(0, 3, 1, 2) for part, entry in zip(parts, filters, strict=True)]
        torch._foreach_mul_(updates, [-rate * ADAMW_UPDATE_RMS * max(shape) ** 0.5 for rate in rates])
        torch._foreach_add_(weights, updates)
        for weight in weights:
            weight.grad = None  # AdamW then skips it.


def orthogonalize(matrices: Tensor) -> Tensor:
    """Return `matrices` (B, M, N) with the same singular vectors, and all but the smallest singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    gram, wide = matrices @ matrices.mT, torch.promote_types(matrices.dtype, torch.float32)
    # At least the square of the largest singular value. Dividing the small matrices saves a pass.
    bound = torch.linalg.vector_norm(gram, dim=(1, 2), keepdim=True, dtype=wide) + 1e-20
    polynomial = _evaluate_quintic(gram.div_(bound))
    if matrices.is_cpu and matrices.dtype == wide:  # Steps on the small matrices alone, for which bf16 is too coarse
        product = polynomial
        for _ in range(NEWTON_SCHULZ_STEPS - 1):
            polynomial = _evaluate_quintic(gram := polynomial @ gram @ polynomial)
            product = polynomial @ product
        return product.mul_(bound.rsqrt()) @ matrices
    matrices = polynomial.mul_(bound.rsqrt()) @ matrices
    for _ in range(NEWTON_SCHULZ_STEPS - 1):
        matrices = _evaluate_quintic(matrices @ matrices.mT) @ matrices
    return matrices


def _evaluate_quintic(gram: Tensor) -> Tensor:
    a, b, c = QUINTIC
    polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    polynomial.diagonal(dim1=1, dim2=2).add_(a)
    return polynomial


def _uses_muon(weight: Tensor, group: dict) -> bool:
    return weight.dim() == 4 and weight.grad is not None and group.get('muon', True)
