"""mmengine fetches `torchvision://` weights from a host that many networks block, and reads no safetensors.

This adds `hf://OWNER/REPO[@REVISION][/FILE]` and local `.safetensors` files. Can go when mmengine reads both.
"""

import re
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from dsanet_mmdet.errors import ResultWarning, UserError

SCHEME = 'hf://'
DEFAULT_FILE = 'model.safetensors'
ADDRESS = re.compile(
    SCHEME + r'(?P<repository>[^/@]+/[^/@]+)(?:@(?P<revision>refs/pr/\d+|[^/]+))?(?:/(?P<filename>.*))?'
)


class HubFile(NamedTuple):
    repository: str
    revision: str
    filename: str

    @classmethod
    def parse(cls, address: str, default_filename: str = DEFAULT_FILE) -> 'HubFile':
        if not (match := ADDRESS.fullmatch(address)):
            raise UserError(f'{address} is not of the form hf://OWNER/REPO[@REVISION][/FILE].')
        return cls(match['repository'], unquote(match['revision'] or 'main'), match['filename'] or default_filename)

    def download(self) -> Path:
        """Return the file's path in the Hub's cache. A process asks the Hub about each file only once."""
        return _download_once(self)

    def get_sibling(self, name: str) -> 'HubFile':
        """Return the file `name` in the same directory and the same commit, even if the branch has moved."""
        commit = self.download().parents[self.filename.count('/')].name  # The cache has snapshots/COMMIT/FILENAME.
        return HubFile(self.repository, commit, PurePosixPath(self.filename).with_name(name).as_posix())


def register_scheme(runner: ModuleType) -> None:
    loader = runner.CheckpointLoader
    loader.register_scheme(SCHEME, load_from_hub, force=True)
    loader.register_scheme(r'(?!\w+://).*\.safetensors$', load_from_safetensors, force=True)


def load_from_hub(address: str, map_location: Any = None) -> Any:
    from mmengine.runner import CheckpointLoader

    return CheckpointLoader.load_checkpoint(str(HubFile.parse(address).download()), map_location, logger='silent')


def load_from_safetensors(path: str, map_location: Any = None) -> Any:
    from safetensors.torch import load_file

    return load_file(Path(path).expanduser())


@cache
def _download_once(file: HubFile) -> Path:
    from huggingface_hub import hf_hub_download

    repository, revision, filename = file
    try:
        return Path(hf_hub_download(repository, filename, revision=revision))
    except Exception as error:  # The HTTP client's errors share no base class with the Hub's or with OSError.
        cause = error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__
        failure = f'Could not fetch {filename} from {SCHEME}{repository}@{revision} ({cause}).'
        with suppress(OSError, ValueError):
            cached_path = Path(hf_hub_download(repository, filename, revision=revision, local_files_only=True))
            warnings.warn(f'{failure} The cached copy is used.', ResultWarning, stacklevel=2)
            return cached_path
        raise UserError(
            f'{failure} Check the name and the network, or download '
            f'https://huggingface.co/{repository}/resolve/{quote(revision, safe="")}/{filename} and name that file '
            'instead (for a backbone, with --pretrained FILE).'
        ) from error
