"""What a GPU would launch and wait for, counted on the tests' simulated one. Counts do not depend on image size."""

from collections import Counter
from contextlib import ExitStack

import torch
from mmdet.testing import demo_mm_inputs

from benchmarks import inputs
from dsanet_mmdet.backends import apply_fast_path, cache_weights
from dsanet_mmdet.runs.config_files import load_config
from tests.simulated_gpu import simulate_gpu


def count(name: str, training: bool, batch: int) -> Counter[str]:
    """Forward, loss and backward, or prediction, in mixed precision. `name` is 'stock', or a config of ours."""
    is_stock = name == 'stock'
    model = inputs.build((inputs.load_stock_config() if is_stock else load_config(name)).model).train(training)
    with simulate_gpu() as operators, ExitStack() as contexts:
        model.to('cuda')
        if not is_stock:
            apply_fast_path(model, 'bf16', 'cuda')
        if not training:
            contexts.enter_context(cache_weights(model))
        for _ in range(2):  # The first step fills caches.
            images = demo_mm_inputs(batch, [[3, 32, 32 + 32 * (row % 2)] for row in range(batch)], [7] * batch)
            data = model.data_preprocessor(images, training)
            model.zero_grad()
            operators.counts.clear()
            with torch.autocast('cuda', torch.bfloat16, enabled=is_stock), torch.set_grad_enabled(training):
                outputs = model(**data, mode='loss' if training else 'predict')
            if training:
                model.parse_losses(outputs)[0].backward()
        return operators.counts.copy()
