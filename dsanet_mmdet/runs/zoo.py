"""mmdet's model zoo, as the installed mmdet lists it."""

import os
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import yaml

HOST = 'https://download.openmmlab.com'
MIRROR_VARIABLE = 'DSANET_ZOO_URL'


class ZooModel(NamedTuple):
    config: Path
    weights: str


def find_mmdet_directory() -> Path:
    """Return the directory of mmdet's configs and tools: inside the wheel's package, or else the checkout."""
    package = Path(find_spec('mmdet').origin).parent  # type: ignore[union-attr, arg-type]
    return package / '.mim' if (package / '.mim').is_dir() else package.parent


def find_zoo_model(name: str | Path) -> ZooModel | None:
    """Return the zoo model `name`, or None. An existing file or directory of that name takes precedence."""
    is_name = re.fullmatch(r'[\w+.-]+', name := str(name)) and not name.endswith('.pth') and not os.path.exists(name)
    return load_zoo_index().get(name.lower()) if is_name else None


@cache
def load_zoo_index() -> dict[str, ZooModel]:
    """Return the zoo's models by their lower-case names and aliases."""
    root, models = find_mmdet_directory(), {}
    index = root / 'model-index.yml'
    for metafile in (root / name for name in (_read_yaml(index)['Import'] if index.is_file() else ())):
        for model in (model for model in _read_yaml(metafile)['Models'] if model.get('Weights')):
            weights, aliases = (
                value if isinstance(value, list) else [value] for value in (model['Weights'], model.get('Alias', []))
            )
            for name in (model['Name'], *aliases):
                models[name.lower()] = ZooModel(_find_config(root, model['Config']), weights[0])
    return models


def is_zoo_url(url: str) -> bool:
    """Return whether `url` is on the zoo's host or in its index."""
    return url.startswith(f'{HOST}/') or any(model.weights == url for model in load_zoo_index().values())


def apply_mirror(address: str) -> str:
    """Return the zoo URL `address` on the mirror that `MIRROR_VARIABLE` names, if any."""
    mirror = os.environ.get(MIRROR_VARIABLE)
    return mirror.rstrip('/') + address.removeprefix(HOST) if mirror and address.startswith(f'{HOST}/') else address


def _find_config(root: Path, listed_path: str) -> Path:
    """Return the config that the index lists. Some entries are URL-quoted, and some name the wrong directory."""
    path = root / unquote(listed_path)
    return path if path.is_file() else next(root.glob(f'configs/*/{path.name}'), path)


def _read_yaml(path: Path) -> dict:
    return yaml.load(path.read_bytes(), getattr(yaml, 'CSafeLoader', yaml.SafeLoader))
