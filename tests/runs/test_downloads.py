"""Downloads from a local server that acts as the model zoo and as the Hugging Face Hub."""

import hashlib
import io
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub.constants
import pytest
import safetensors.torch
import torch
from mmengine.runner import CheckpointLoader

from dsanet_mmdet.compat import hub_weights
from dsanet_mmdet.compat.hub_weights import HubFile
from dsanet_mmdet.errors import ResultWarning, UserError
from dsanet_mmdet.runs import weights, zoo
from dsanet_mmdet.runs.checkpoint import read_checkpoint
from dsanet_mmdet.runs.config_files import CONFIGS
from tests.helpers import build, load_stock_config, shrink_model

STATE = {'weight': torch.arange(4000.0)}
COMMIT, NEXT_COMMIT = 'a' * 40, 'b' * 40


class FileHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append((self.command, self.path))
        content = self.server.files.get(self.path)
        self.send_response(404 if content is None else 200)
        self.send_header('X-Repo-Commit', self.server.commit)
        self.send_header('ETag', hashlib.sha256(content or b'').hexdigest())
        self.send_header('Content-Length', str(len(content or b'')))
        self.end_headers()
        return content or b''

    def do_GET(self):
        content = self.do_HEAD()
        self.wfile.write(content[: len(content) // 2] if self.server.truncates else content)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(('127.0.0.1', 0), FileHandler) as server:
        server.files, server.requests, server.truncates, server.commit = {}, [], False, COMMIT
        server.url = f'http://127.0.0.1:{server.server_port}'
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name, value in {zoo.MIRROR_VARIABLE: server.url, 'TORCH_HOME': tmp_path, 'no_proxy': '127.0.0.1'}.items():
            monkeypatch.setenv(name, str(value))
        template = server.url + '/{repo_id}/resolve/{revision}/{filename}'
        settings = dict(HF_HUB_OFFLINE=False, HF_HUB_CACHE=str(tmp_path / 'hub_cache'), HF_HUB_ETAG_TIMEOUT=10)
        for name, value in dict(settings, ENDPOINT=server.url, HUGGINGFACE_CO_URL_TEMPLATE=template).items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr('time.sleep', lambda seconds: None)  # Between the Hub client's retries
        hub_weights._download_once.cache_clear()
        yield server
        server.shutdown()


def publish_checkpoint(server, has_hash=True):
    torch.save({'state_dict': STATE}, buffer := io.BytesIO())
    name = f'model-{hashlib.sha256(buffer.getvalue()).hexdigest()[:8]}.pth' if has_hash else 'model.pth'
    server.files[f'/{name}'] = buffer.getvalue()
    return name


def assert_has_state(source):
    torch.testing.assert_close(read_checkpoint(source).content['state_dict'], STATE)


@pytest.mark.parametrize('has_hash', [True, False])
def test_a_truncated_download_is_not_kept(server, tmp_path, has_hash):
    url, server.truncates = f'{zoo.HOST}/{publish_checkpoint(server, has_hash)}', True
    with pytest.raises(UserError, match='Try again'):
        read_checkpoint(url)
    assert list(tmp_path.glob('hub/checkpoints/*')) == []
    server.truncates = False
    for _ in range(2):
        assert_has_state(url)
    assert len(server.requests) == 2


@pytest.mark.parametrize('has_hash', [True, False])
def test_a_truncated_file_in_the_cache_is_replaced(server, tmp_path, has_hash):
    name = publish_checkpoint(server, has_hash)
    (path := tmp_path / 'hub/checkpoints' / name).parent.mkdir(parents=True)
    path.write_bytes(server.files[f'/{name}'][:999])
    assert_has_state(f'{zoo.HOST}/{name}')
    assert path.read_bytes() == server.files[f'/{name}']


def test_only_the_zoos_file_names_are_taken_to_hold_a_hash(server):
    server.files['/model-20270108.pth'] = server.files[f'/{publish_checkpoint(server)}']
    with pytest.raises(UserError, match='invalid hash'):
        read_checkpoint(f'{zoo.HOST}/model-20270108.pth')
    assert_has_state(f'{server.url}/model-20270108.pth')


@pytest.mark.parametrize('scheme', ['zoo', 'hub'])
def test_a_dropped_download_of_a_backbone_is_reported_as_one(server, scheme):
    server.files['/me/net/resolve/main/model.safetensors'] = safetensors.torch.save(STATE)
    source, server.truncates = 'hf://me/net' if scheme == 'hub' else f'{zoo.HOST}/{publish_checkpoint(server)}', True
    cfg = shrink_model(load_stock_config().model)
    cfg.backbone.init_cfg = dict(type='Pretrained', checkpoint=source)
    with pytest.raises(UserError, match=r'^Could not fetch'):
        weights.initialize(build(cfg))


def test_the_hub_is_asked_once_and_never_for_a_cached_commit(server):
    server.files['/me/net/resolve/main/model.safetensors'] = safetensors.torch.save(STATE)
    for source in ('hf://me/net', 'hf://me/net/model.safetensors', 'hf://me/net@main', f'hf://me/net@{COMMIT}'):
        assert_has_state(source)
        CheckpointLoader.load_checkpoint(source)
    assert [method for method, path in server.requests if '/resolve/' in path] == ['HEAD', 'GET']


def test_a_failed_request_falls_back_to_the_cache(server, monkeypatch):
    server.files['/me/net/resolve/main/model.safetensors'] = safetensors.torch.save(STATE)
    assert_has_state('hf://me/net')
    hub_weights._download_once.cache_clear()

    def raise_overflow(*args, **kwargs):
        raise OverflowError('timeout is too large')

    monkeypatch.setattr('huggingface_hub.file_download.get_hf_file_metadata', raise_overflow)
    with pytest.warns(ResultWarning, match='cached copy'):
        assert_has_state('hf://me/net')


def test_a_sibling_comes_from_the_commit_of_the_weights(server):
    server.files = {
        '/me/net/resolve/v1/a/model.safetensors': b'weights',
        f'/me/net/resolve/{COMMIT}/a/dsanet.json': b'same commit',
        '/me/net/resolve/v1/a/dsanet.json': b'next commit',
    }
    (file := HubFile.parse('hf://me/net@v1/a/model.safetensors')).download()
    server.commit = NEXT_COMMIT
    assert file.get_sibling('dsanet.json').download().read_bytes() == b'same commit'


@pytest.mark.parametrize(
    ('address', 'revision', 'filename'),
    [
        ('hf://me/net/', 'main', 'model.safetensors'),
        ('hf://me/net@v1.0', 'v1.0', 'model.safetensors'),
        ('hf://me/net@refs/pr/3/a/b@c.pth', 'refs/pr/3', 'a/b@c.pth'),
        ('hf://me/net@feature%2Fx/b.pth', 'feature/x', 'b.pth'),
    ],
)
def test_hub_addresses(address, revision, filename):
    assert HubFile.parse(address) == ('me/net', revision, filename)


@pytest.mark.parametrize('address', ['hf://net', 'hf://me/net@', 'hf://me@v1/net'])
def test_a_malformed_hub_address_is_refused(address):
    with pytest.raises(UserError, match='OWNER/REPO'):
        read_checkpoint(address)


def test_our_configs_pin_one_commit_of_each_repository():
    texts = (path.read_text() for path in CONFIGS.rglob('*.py'))
    files = {HubFile.parse(address) for text in texts for address in re.findall(r"hf://[^']+", text)}
    assert len(files) == len({file.repository for file in files}) == 4
    assert [file.repository for file in files if len(file.revision) != 40] == ['timm/resnet101.tv_in1k']


def test_every_zoo_entry_has_its_config():
    assert len(zoo.load_zoo_index()) > 500
    assert [name for name, model in zoo.load_zoo_index().items() if not model.config.is_file()] == []
