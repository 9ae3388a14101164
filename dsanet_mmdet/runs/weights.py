"""Loads weights, and reports every layer that keeps its random initialization."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from mmengine.logging import print_log
from torch import Tensor, nn

from dsanet_mmdet.errors import UserError, format_truncated
from dsanet_mmdet.models import DSANeck
from dsanet_mmdet.models.detr import RESNET_PREFIX
from dsanet_mmdet.runs.checkpoint import read_checkpoint
from dsanet_mmdet.runs.downloads import load_safely
from dsanet_mmdet.runs.predictors import CLASS_PREDICTORS, match_classes, remap_predictors

State = dict[str, Tensor]

# If a smaller fraction of the backbone's or the file's tensors match, the file is for another architecture.
MIN_LOADED_FRACTION = 0.7


class StateMatch(NamedTuple):
    state: State  # The model's own, with the file's tensors wherever they fit
    missing: list[str]
    mismatched: list[str]
    unused: list[str]
    identities: list[str]  # Of `missing`: whole modules that start as the identity


def load_strict(model: nn.Module, state: State, source: str, new_layers_allowed: bool = False) -> None:
    """Load `state` from the file `source` into `model`, whose architecture must match exactly.

    Args:
        new_layers_allowed: The file may lack attention modules and gates, which start as the identity.
    """
    fit = _match_state(model, state)
    missing = [key for key in fit.missing if not new_layers_allowed or key not in fit.identities]
    differences = {'missing from it': missing, 'of another shape': fit.mismatched, 'unknown to the model': fit.unused}
    if mismatches := [
        f'{len(keys)} tensors {what} ({_summarize_layers(keys, 3)})' for what, keys in differences.items() if keys
    ]:
        raise UserError(
            f'{source} is for another architecture or other classes: {"; ".join(mismatches)}. Use the config that '
            'it was trained with, which is in its run directory. To fine-tune from it, train with '
            '--cfg-options load_from=FILE.'
        )
    if fit.identities:
        print_log(f'{source} has no {_summarize_layers(fit.identities, 3)}. Untrained, they change nothing.', 'current')
    model.load_state_dict(fit.state)


def adapt_state_dict(
    model: nn.Module, state: State, source: str, classes: tuple[Sequence[str], Sequence[str]] | None = None
) -> State:
    """Return the state of `model`, a detector or a backbone, with the tensors of `state` that fit.

    The log names the other layers, and the file `source`.

    Args:
        classes: Those of the file and those of the model, if they differ.
    """
    fit = _match_state(model, remap_predictors(model, state, *classes) if classes else state)
    # A confidence that is the same everywhere leaves the order of the detections as it was.
    fit.state.update({key: torch.zeros_like(fit.state[key]) for key in fit.missing if '.retina_conf.' in key})
    prefix, uninitialized = 'backbone.' if hasattr(model, 'backbone') else '', [*fit.mismatched, *fit.missing]
    needed = {key for key in _list_saved_keys(model) if key.startswith(prefix)}.difference(fit.identities)
    stages = tuple({prefix + key.removeprefix(prefix).partition('.')[0] for key in needed})
    loaded = len(needed.difference(uninitialized))
    if loaded < MIN_LOADED_FRACTION * max(len(needed), loaded + sum(key.startswith(stages) for key in fit.unused)):
        advice = ' For the weights of a backbone alone, use --pretrained FILE.' if prefix else ''
        raise UserError(
            f"{source} is for another architecture: it fills {loaded} of the backbone's {len(needed)} tensors, and "
            f'has {len(fit.unused)} that the model does not know. Use weights for this backbone and depth.{advice}'
        )
    notes = [f'These layers are newly initialized: {_summarize_layers(uninitialized, 12)}'] if uninitialized else []
    has_predictors = any(CLASS_PREDICTORS.search(key) for key in set(fit.state).difference(uninitialized))
    if classes and has_predictors and (kept := [classes[1][label] for label in match_classes(*classes)]):
        notes.append(f'Of the {len(classes[1])} classes, these keep their predictors: {format_truncated(kept, 12)}')
    notes += [f'Not used: {_summarize_layers(fit.unused, 5)}'] if prefix and fit.unused else []
    print_log('. '.join([f'Loaded {source}', *notes]), 'current')
    return fit.state


def initialize(model: Any) -> None:
    """Call `model.init_weights`, and raise an error where it would only warn of mismatched pretrained weights."""
    init_cfg = getattr(getattr(model, 'backbone', None), 'init_cfg', None)
    entries = init_cfg if isinstance(init_cfg, list) else [init_cfg or {}]
    if not (source := next((entry['checkpoint'] for entry in entries if 'checkpoint' in entry), None)):
        return load_safely()(model.init_weights)()

    def adapt_weights(backbone: nn.Module, state: State, *_: Any) -> None:
        # This sees the weights after a backbone's own conversions. They may be a whole classifier's, or DETR's.
        prefix = next(
            (
                candidate
                for candidate in ('backbone.', RESNET_PREFIX)
                if any(key.startswith(candidate) for key in state)
            ),
            '',
        )
        inside = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        fitted = adapt_state_dict(backbone, inside, source)
        state.clear()
        state.update(fitted)

    try:
        with load_safely(), model.backbone.register_load_state_dict_pre_hook(adapt_weights):
            model.init_weights()
    except UserError:
        raise
    except Exception as error:  # A backbone's own loader can fail in any way.
        read_checkpoint(source)  # Explains a file that cannot be read.
        raise UserError(f'{source} is for another architecture ({error}). Use weights for this backbone.') from error


def _match_state(model: nn.Module, state: State) -> StateMatch:
    state = {key.removeprefix('module.'): value for key, value in state.items() if isinstance(value, Tensor)}
    for name, module in model.named_modules():
        if isinstance(module, DSANeck):
            module.rename_stock_keys(state, f'{name}.')
    model_state = model.state_dict()
    mismatched = [key for key, value in state.items() if key in model_state and model_state[key].shape != value.shape]
    missing = [key for key in _list_saved_keys(model) if key not in state]
    unused = [key for key in state if key not in model_state and not key.endswith('num_batches_tracked')]
    optional = (item for item in model.named_modules() if getattr(item[1], 'starts_as_identity', False))
    keys_by_module = ([f'{name}.{key}' for key in _list_saved_keys(module)] for name, module in optional)
    identities = [key for keys in keys_by_module if state.keys().isdisjoint(keys) for key in keys]
    model_state.update({key: value for key, value in state.items() if key in model_state and key not in mismatched})
    return StateMatch(model_state, missing, mismatched, unused, identities)


def _list_saved_keys(model: nn.Module) -> list[str]:
    return [key for key in model.state_dict() if not key.endswith('num_batches_tracked')]


def _summarize_layers(keys: Iterable[str], limit: int) -> str:
    """Return up to `limit` patterns for `keys`, such as 'backbone.layer*.*.gate'."""
    layers = (re.sub(r'\b(gate|attention)\..*', r'\1', key.rpartition('.')[0] or key) for key in keys)
    return format_truncated(dict.fromkeys(re.sub(r'(?<=\.)\d+|(?<=layer)\d', '*', layer) for layer in layers), limit)
