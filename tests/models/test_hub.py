"""Loading by name, from a stand-in for the hub on loopback."""

import hashlib
import http.server
import threading

import huggingface_hub
import pytest
from flax import nnx
from huggingface_hub import constants, file_download
from models import sentence_cases
from models.checkpoints import FIXTURES

import portakern as pk

pytestmark = pytest.mark.same_on_every_jax

NAME, OLD, NEW = "owner/model", "a" * 40, "b" * 40
FILES = {path.name: path.read_bytes() for path in (FIXTURES / "llama").iterdir()} | {
    "chat_template.jinja": b"old",
    "generation_config.json": b'{"eos_token_id": 7}',
}
NEWER = {"chat_template.jinja": b"new", "generation_config.json": b'{"eos_token_id": 8}'}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        revision, name = self.path.split("/", 5)[-2:]
        hub.requests.append(name)
        commit = hub.main if revision == "main" else revision
        data = hub.commits.get(commit, {}).get(name)
        status = hub.errors.get(name, hub.errors.get("*")) or (404 if data is None else 200)
        data = data if status == 200 else b""
        self.send_response(status)
        if status == 200 or (status == 404 and not hub.is_mirror):
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha1(data).hexdigest())
        if status == 404 and not hub.is_mirror:
            missing = "Entry" if commit in hub.commits else "Revision"
            self.send_header("X-Error-Code", f"{missing}NotFound")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.commits, server.main = {OLD: dict(FILES), NEW: FILES | NEWER}, OLD
    server.errors, server.requests, server.is_mirror = {}, [], False
    endpoint = f"http://127.0.0.1:{server.server_port}"
    path = "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    # The client would wait between its tries.
    monkeypatch.setattr(file_download, "_DEFAULT_RETRY_ON_STATUS_CODES", ())
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def stop(**options):
    return pk.models.load(NAME, device="cpu", **options)._config.stop_tokens


def chat(source=NAME, **options):
    tokenizer = pk.models.load_tokenizer(source, **options)
    return tokenizer.decode(tokenizer.encode_chat("hi"))


def download(*names):
    for name in names:
        huggingface_hub.hf_hub_download(NAME, name)


@pytest.mark.parametrize("first", [stop, chat])
def test_a_model_and_its_tokenizer_come_from_one_commit(hub, first):
    first()
    hub.main = NEW
    assert (stop(), chat()) == ((7,), "old")
    assert (stop(revision=NEW), chat(revision=NEW)) == ((8,), "new")


def test_a_saved_model_gets_the_tokenizer_of_its_own_commit(hub, tmp_path):
    model = pk.models.load(NAME, device="cpu")
    hub.main = NEW
    download("config.json")  # This moves the cache on.
    pk.models.save(model, tmp_path / "saved")
    assert chat(tmp_path / "saved") == "old"


@pytest.mark.parametrize("fill", [lambda: (stop(), chat()), lambda: download(*FILES)])
def test_a_cached_model_loads_with_no_request(hub, fill):
    fill()
    hub.requests.clear()
    assert (stop(), chat(), hub.requests) == ((7,), "old", [])


@pytest.mark.parametrize(
    "cached", [["tokenizer.json"], FILES.keys() - {"chat_template.jinja"}], ids=["one", "most"]
)
def test_a_template_that_the_cache_lacks_is_fetched(hub, cached):
    download(*cached)
    assert chat() == "old"


@pytest.mark.parametrize("status", [401, 403, 429, 500, 503])
@pytest.mark.parametrize(
    ("name", "load", "wanted"),
    [
        ("chat_template.jinja", chat, "old"),
        ("generation_config.json", stop, (7,)),
        ("model.safetensors", stop, (7,)),
    ],
)
def test_only_not_found_means_absent(hub, status, name, load, wanted):
    hub.errors[name] = status
    for _ in range(2):  # What the first try left in the cache does not pass for the whole.
        with pytest.raises(OSError, match=f"{name} could not be downloaded.*{status}") as caught:
            load()
        assert "connection" not in str(caught.value)
    hub.errors.clear()
    assert load() == wanted


@pytest.mark.parametrize("is_offline", [False, True])
def test_generation_is_refused_while_its_settings_are_out_of_reach(hub, is_offline, monkeypatch):
    download("config.json", "model.safetensors")
    hub.errors["*"] = 401
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    model = pk.models.load(NAME, device="cpu")
    with pytest.raises(ConnectionError, match=r"generation_config\.json could not be fetched"):
        pk.models.generate(model, [[1, 2]], max_new_tokens=1)
    pk.models.Engine(model, cache_tokens=64, generation_config={})
    with pytest.raises(OSError, match="cannot be reached" if is_offline else "hf auth login"):
        chat()


def test_a_chat_is_refused_while_its_template_is_out_of_reach(hub):
    download(*FILES.keys() - {"chat_template.jinja"})
    hub.errors["*"] = 401
    tokenizer = pk.models.load_tokenizer(NAME)
    assert tokenizer.decode(tokenizer.encode("hi")) == "hi"
    with pytest.raises(ConnectionError, match="chat template is not known"):
        tokenizer.encode_chat("hi")


def test_a_tokenizer_is_refused_while_its_settings_are_out_of_reach(hub):
    download("tokenizer.json")
    hub.errors["*"] = 401
    with pytest.raises(ConnectionError, match=r"tokenizer_config\.json.*could not be fetched"):
        pk.models.load_tokenizer(NAME)


def test_generation_settings_are_fetched_for_a_model_that_was_cached_without_them(hub):
    download(*FILES.keys() - {"generation_config.json"})
    assert stop() == (7,)


def publish(hub, folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    hub.commits[OLD] = {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def test_an_encoder_that_transformers_cached_embeds_only_with_its_pooling(hub, tmp_path):
    publish(hub, folder := sentence_cases.FOLDER / "model")
    download("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
    pk.models.load_tokenizer(NAME)
    hub.errors["*"] = 401
    model = pk.models.load(NAME, device="cpu")
    pk.models.save(model, tmp_path / "saved")
    pk.models.export(model, tmp_path / "exported")
    for source in (NAME, tmp_path / "saved", tmp_path / "exported"):
        with pytest.raises(ValueError, match=r"modules\.json could not be fetched"):
            pk.models.embed(pk.models.load(source, device="cpu"), [[1, 2]])
    hub.errors.clear()
    fetched, local = (pk.models.load(source, device="cpu") for source in (NAME, folder))
    assert fetched._config == local._config


@pytest.mark.parametrize("folder", [FIXTURES / "bert", sentence_cases.FOLDER / "model"])
@pytest.mark.parametrize("fill", ["load", "load through a mirror", "snapshot"])
def test_what_one_load_or_a_whole_download_cached_serves_offline(hub, folder, fill, monkeypatch):
    hub.is_mirror = "mirror" in fill
    publish(hub, folder)
    hub.commits[OLD][".gitattributes"] = b"*.safetensors filter=lfs"
    if fill == "snapshot":
        download(*hub.commits[OLD])
    else:
        pk.models.load(NAME, device="cpu")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    cached, local = (pk.models.load(source, device="cpu") for source in (NAME, folder))
    assert cached._config == local._config


def test_a_model_is_not_saved_without_a_tokenizer_that_is_out_of_reach(hub, tmp_path):
    model = pk.models.load(NAME, device="cpu")
    hub.errors["*"] = 503
    with pytest.raises(OSError, match=r"is unchanged.*503"):
        pk.models.save(model, tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_an_adapter_on_the_hub_finds_its_base_and_the_tokenizer(hub, tmp_path):
    base = pk.models.load(FIXTURES / "llama", device="cpu")
    pk.nnx.add_lora(base, 2, rngs=nnx.Rngs(0), include="*.0.mlp.up")
    pk.models.export(base, tmp_path / "adapter")
    hub.commits[OLD] = {x.name: x.read_bytes() for x in (tmp_path / "adapter").glob("adapter_*")}
    assert pk.models.load(NAME, device="cpu").layers[0].mlp.up.lora_a.shape == (48, 2)
    assert chat() == chat(FIXTURES / "llama")


def test_a_bad_revision_is_named(hub):
    with pytest.raises(FileNotFoundError, match="no revision nightly"):
        stop(revision="nightly")
    with pytest.raises(ValueError, match="revision must be"):
        stop(revision=3)
    with pytest.raises(ValueError, match="revision applies only to a hub name"):
        chat(FIXTURES / "llama", revision="main")
