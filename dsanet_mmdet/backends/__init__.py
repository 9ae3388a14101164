"""The fast path: all code that exists for one device's speed. It changes how a model runs, and not its weights."""

from dsanet_mmdet.backends.convolution import cache_weights
from dsanet_mmdet.backends.fast_path import apply_fast_path, compile_network

__all__ = ['apply_fast_path', 'cache_weights', 'compile_network']
