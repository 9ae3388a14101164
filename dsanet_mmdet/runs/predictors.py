"""Maps a trained head's class predictors to another list of classes, by name."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn

CLASS_PREDICTORS = re.compile(r'(?<!rpn)_cls\.|cls_branches\.|fc_reg\.|conv_logits\.|^head\.fc\.')


def match_classes(old: Sequence[str], new: Sequence[str]) -> dict[int, int]:
    """Map each index in `new` to the index of the same name in `old`. Case matters only if it is ambiguous."""
    labels = {name.casefold(): label for label, name in enumerate(old)} | {
        name: label for label, name in enumerate(old)
    }
    matches = (labels.get(name, labels.get(name.casefold())) for name in new)
    return {label: earlier for label, earlier in enumerate(matches) if earlier is not None}


def remap_predictors(model: nn.Module, state: dict[str, Tensor], old: Sequence[str], new: Sequence[str]) -> dict:
    """Return `state` with its predictors reordered from the classes `old` to `new`, to fit `model`.

    Predictors without a shared class are omitted.
    """
    shared, model_state = match_classes(old, new), model.state_dict()
    state = {key.removeprefix('module.'): value for key, value in state.items()}
    kept = {key: value for key, value in state.items() if not CLASS_PREDICTORS.search(key)}
    for key in state.keys() - kept.keys() if shared else ():
        if key in model_state and model_state[key].dim() and model_state[key].shape[1:] == state[key].shape[1:]:
            # A new class starts with the usual bias alone, so that it finds nothing until it has learnt to.
            fresh = model_state[key].cpu().clone() if key.endswith('bias') else torch.zeros(model_state[key].shape)
            if (rows := _remap_rows(model, key, state[key], fresh, len(old), len(new), shared)) is not None:
                kept[key] = rows
    return kept


def _remap_rows(
    model: nn.Module, key: str, trained: Tensor, fresh: Tensor, old: int, new: int, shared: dict[int, int]
) -> Tensor | None:
    """Copy the `shared` rows of `trained` into `fresh`.

    Class rows are ordered by anchor and then by class, with any background last. Box rows are ordered by class first.
    """
    owners = (model.get_submodule(key.rsplit('.', depth)[0]) for depth in range(2, key.count('.') + 1))
    head = next((owner for owner in owners if hasattr(owner, 'num_classes')), None)
    if 'fc_reg' in key and getattr(head, 'reg_class_agnostic', True):
        return trained
    background = int(len(fresh) == new + 1 if 'fc_cls' in key else getattr(head, 'cls_out_channels', new) == new + 1)
    if len(fresh) % (new + background) or len(trained) * (new + background) != len(fresh) * (old + background):
        return None
    labels = shared | ({new: old} if background else {})
    by_class = [
        rows.unflatten(0, (count, -1)) if 'fc_reg' in key else rows.unflatten(0, (-1, count)).transpose(0, 1)
        for rows, count in ((fresh, new + background), (trained, old + background))
    ]
    by_class[0][list(labels)] = by_class[1][list(labels.values())].to(fresh.dtype)
    return fresh
