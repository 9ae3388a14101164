"""A directory to share: the weights as safetensors, and the model's record as JSON."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from dsanet_mmdet.compat.hub_weights import DEFAULT_FILE, SCHEME, HubFile
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.files import SIGNATURE
from dsanet_mmdet.output_directory import OutputDirectory

WEIGHTS, RECORD, CARD = DEFAULT_FILE, 'dsanet.json', 'README.md'
TUPLE = '__tuple__'  # OpenMMLab tells tuples from lists, and JSON does not.


def write_shared(directory: OutputDirectory, state: dict[str, Tensor], meta: dict, card: str) -> None:
    """Write the weights `state`, the record `meta` and the model `card` into `directory`."""
    for path in (directory.path / name for name in (WEIGHTS, RECORD)):
        if path.exists() and not directory.has_written(path):
            raise UserError(f'{path} exists, and dsanet-mmdet did not write it. Move it, or choose another --out.')
    # Some heads share a weight between levels, which safetensors would refuse.
    tensors = {name: value.detach().contiguous().clone() for name, value in state.items()}
    content = safetensors.torch.save(tensors, {'format': 'pt', 'producer': SIGNATURE})
    directory.write(WEIGHTS, lambda path: path.write_bytes(content))
    directory.write_text(RECORD, json.dumps(_encode_tuples(meta), indent=1, ensure_ascii=False) + '\n')
    directory.write_text(CARD, card)


def read_shared_meta(source: str) -> dict:
    """Return the checkpoint `meta` that belongs to the exported weights `source`, or {} for any other file."""
    hub_file = HubFile.parse(source) if source.startswith(SCHEME) else None
    path = hub_file.download() if hub_file else Path(source).expanduser()
    if path.suffix != '.safetensors' or not path.is_file():
        return {}
    with safetensors.safe_open(path, 'pt') as file:
        if (file.metadata() or {}).get('producer') != SIGNATURE:
            return {}
    record = hub_file.get_sibling(RECORD).download() if hub_file else path.with_name(RECORD)
    try:
        meta = json.loads(
            record.read_bytes(), object_hook=lambda entry: tuple(entry[TUPLE]) if TUPLE in entry else entry
        )
        return {'dsanet': meta['dsanet'], 'figures': meta.get('figures', {})}
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise UserError(
            f'{record} is missing or damaged, and {source} needs it. Copy the whole directory again.'
        ) from error


def _encode_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _encode_tuples(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = list(map(_encode_tuples, value))
        return {TUPLE: items} if isinstance(value, tuple) else items
    return value
