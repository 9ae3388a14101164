"""A stand-in for a CUDA device, so that the GPU's code paths run in every test run. It is no substitute for a card.

Tensors that were sent to 'cuda' say that they are there, and are computed on the CPU. Mixing them with others raises
an error, as on a GPU. It counts the operators that are called, and the times that the host would wait for a result.
"""

import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from dsanet_mmdet.layers import attention_kernel

CUDA, CPU = torch.device('cuda', 0), torch.device('cpu')
# Their results are Python numbers, or have shapes that depend on the data.
WAITS = {'_local_scalar_dense', 'nonzero', '_unique2', 'masked_select', 'bincount', 'is_nonzero', 'equal', 'nms'}
TAKE_HOST_INDICES = {'index', 'index_put', 'index_put_', '_index_put_impl_'}
NO_KERNEL = {'empty', 'empty_like', 'empty_strided', 'new_empty', 'new_empty_strided', '_unsafe_view', 'lift_fresh'}

_storages = weakref.WeakSet()


def is_on_gpu(value):
    with torch._C.DisableTorchFunction():
        return isinstance(value, Tensor) and value.untyped_storage() in _storages


def _placed(result, is_gpu=True):
    for tensor in tree_leaves(result):
        if is_gpu and isinstance(tensor, Tensor):
            _storages.add(tensor.untyped_storage())
    return result


def _kind(value):
    if isinstance(value, Tensor):
        return value.device.type
    return torch.device(value).type if isinstance(value, torch.device) or value in ('cuda', 'cuda:0', 'cpu') else None


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts, self.by_name, self.is_copying = Counter(), Counter(), False
        self.in_gpu_call = False  # What such a call makes from nothing is on the GPU too.

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__.partition('.')[0], kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        is_gpu = any(map(is_on_gpu, tensors)) or (self.in_gpu_call and not tensors)
        checked = [args[0], *args[2:3]] if name in TAKE_HOST_INDICES else tensors
        if is_gpu and name != 'copy_' and any(not is_on_gpu(x) and x.dim() for x in checked if isinstance(x, Tensor)):
            raise RuntimeError(f'Expected all tensors to be on the same device, in {func}')
        masks = name in TAKE_HOST_INDICES and any(index is not None and index.dtype == torch.bool for index in args[1])
        counts_items = name == 'repeat_interleave' and 'output_size' not in kwargs
        waits, calls = is_gpu and (name in WAITS or masks or counts_items), not func.is_view and name not in NO_KERNEL
        self.counts.update(calls=calls, waits=waits)
        self.by_name[name] += calls
        if name == 'convolution_backward' and args[2].shape[1] < 16:  # A fault that only the CPU's backend avoids
            args = (*(x.contiguous().flatten().view(x.shape) for x in args[:3]), *args[3:])
        result = func(*args, **kwargs)
        return result if name == 'copy_' or self.is_copying else _placed(result, is_gpu)


class Placement(TorchFunctionMode):
    def __init__(self, operators):
        super().__init__()
        self.operators = operators

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, '__name__', ''), dict(kwargs or {})
        if name in ('to', 'cuda', 'cpu'):
            return self._moved(name, *args, **kwargs)
        if name == 'numpy' and is_on_gpu(args[0]):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        self.operators.counts['waits'] += name == 'tolist' and is_on_gpu(args[0])
        target_device = _kind(kwargs.get('device')) or (args[0].device.type if name.startswith('new_') else None)
        if target_device == 'cuda' and name != '_parse_to':
            return _placed(func(*args, **{**kwargs, 'device': CPU}))
        outer = self.operators.in_gpu_call
        self.operators.in_gpu_call = target_device is None and any(map(is_on_gpu, tree_leaves(args)))
        try:
            return func(*args, **kwargs)
        finally:
            self.operators.in_gpu_call = outer

    def _moved(self, name, x, *args, **kwargs):
        target_device = (
            name if name != 'to' else next(filter(None, map(_kind, (*args, kwargs.get('device')))), x.device.type)
        )
        dtype = next(
            (getattr(arg, 'dtype', arg) for arg in args if isinstance(arg, Tensor | torch.dtype)), kwargs.get('dtype')
        )
        moves = target_device != x.device.type
        self.operators.counts['waits'] += moves and target_device == 'cpu'
        self.operators.is_copying = True
        layout = kwargs.get('memory_format', torch.preserve_format)
        result = Tensor.to(x, dtype=dtype or x.dtype, copy=moves or kwargs.get('copy', False), memory_format=layout)
        self.operators.is_copying = False
        return _placed(
            _Crossing.apply(result, target_device) if moves and result.requires_grad else result,
            target_device == 'cuda',
        )


class _Crossing(torch.autograd.Function):
    """A gradient goes back to the device that its tensor came from."""

    @staticmethod
    def forward(ctx, x, arrived_on):
        ctx.arrived_on = arrived_on
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        with _disable_current_modes():
            return _placed(grad.clone(), ctx.arrived_on == 'cpu'), None


def fits_fused_attention(params):
    """The rules of CUDA's memory-efficient kernel, which fails on misaligned strides that it has accepted."""
    return all(
        x.shape[-1] % (16 // x.element_size()) == 0 and x.stride(-1) == 1
        for x in (params.query, params.key, params.value)
    )


class FusedAttention(torch.autograd.Function):
    """One call in each direction."""

    @staticmethod
    def forward(ctx, query, key, value, bias, scale, counts):
        if any(stride % (16 // x.element_size()) for x in (query, key, value) for stride in x.stride()[:-1]):
            raise RuntimeError('query is not correctly aligned')
        ctx.inputs, ctx.counts = [x.detach().requires_grad_() for x in (query, key, value)], counts
        counts['calls'] += 1
        with _disable_current_modes(), torch.enable_grad():
            query, key, value = ctx.inputs
            ctx.output = (query @ key.mT * scale + (0 if bias is None else bias)).softmax(-1) @ value
        return _placed(ctx.output.detach())

    @staticmethod
    def backward(ctx, grad):
        ctx.counts['calls'] += 1
        with _disable_current_modes():
            return *_placed(torch.autograd.grad(ctx.output, ctx.inputs, grad)), None, None, None


@contextmanager
def simulate_gpu():
    """Yields the dispatch mode, whose `counts` has 'calls' and 'waits'."""
    operators = Operators()

    def device(x):
        return CUDA if is_on_gpu(x) else torch._C.TensorBase.device.__get__(x)

    def as_cpu(function):  # Autocast goes by where tensors really are.
        return lambda *kind: function('cpu')

    class Autocast(torch.autocast):
        def __init__(self, device_type, *args, **kwargs):
            super().__init__('cpu', *args, **kwargs)

    def attention(query, key, value, bias, scale=None):
        if bias is not None and bias.dtype == torch.bool:
            bias = torch.where(bias, 0.0, -torch.inf).to(query.dtype)
        scale = scale or query.shape[-1] ** -0.5
        return FusedAttention.apply(query, key, value, bias, scale, operators.counts)

    def backward(*args, run=torch.autograd._engine_run_backward, **kwargs):  # A mode is off inside its own handler.
        with Placement(operators):
            return run(*args, **kwargs)

    with ExitStack() as stack:
        for owner, name, value in [
            (Tensor, 'device', property(device)),
            (Tensor, 'is_cuda', property(is_on_gpu)),
            (Tensor, 'is_cpu', property(lambda x: device(x).type == 'cpu')),
            (torch, 'autocast', Autocast),
            (torch, 'is_autocast_enabled', as_cpu(torch.is_autocast_enabled)),
            (torch, 'get_autocast_dtype', as_cpu(torch.get_autocast_dtype)),
            (torch.autograd, '_engine_run_backward', backward),
            (F, 'scaled_dot_product_attention', attention),
            (attention_kernel, 'can_use_efficient_attention', fits_fused_attention),
        ]:
            stack.enter_context(patch.object(owner, name, value, create=True))
        stack.enter_context(Placement(operators))
        yield stack.enter_context(operators)
