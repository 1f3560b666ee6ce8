import errno
import json
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from huggingface_hub import constants, file_download, hf_hub_download, snapshot_download
from mock_hub import TOKEN, require_published
from tiny import save, tiny_model

from quantplan.checkpoint.files import Checkpoint
from quantplan.checkpoint.hub import Snapshot, Unreachable
from quantplan.checkpoint.manifest import read_manifest
from quantplan.checkpoint.pin import describe, omissions, pin
from quantplan.checkpoint.weights import Weights, open_weights
from quantplan.errors import QuantplanError

REPO = "owner/tiny"
FIRST = "model-00001-of-00003.safetensors"
EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture
def commit(hub, folder):
    return hub.publish(REPO, folder)


def read_all(pinned):
    checkpoint = Checkpoint(REPO, pinned)
    checkpoint.folder()
    weights = Weights(checkpoint, read_manifest(checkpoint))
    return {key: weights.read(key) for key in weights.entries}


def test_the_audit_downloads_no_weight_and_a_read_only_its_shard(hub, commit, folder):
    checkpoint = Checkpoint(REPO, pin(REPO))
    weights = Weights(checkpoint, read_manifest(checkpoint))
    assert checkpoint.pin["commit"] == commit
    assert weights.manifest == open_weights(folder).manifest
    assert (checkpoint.folder() / "tokenizer.json").is_file()
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]
    assert torch.equal(weights.read(EMBEDDING), tiny_model().state_dict()[EMBEDDING])
    assert [name for name in hub.downloads if name.endswith(".safetensors")] == [FIRST]


def test_headers_come_from_a_server_that_ignores_ranges(hub, commit, folder):
    hub.honours_ranges = False
    assert open_weights(REPO).manifest == open_weights(folder).manifest


def test_the_pin_holds_after_main_has_moved(hub, commit, tmp_path):
    pinned = pin(REPO)
    newer = hub.publish(REPO, save(tiny_model(seed=1), tmp_path / "newer"))
    assert pin(REPO)["commit"] == newer
    assert pin(REPO, commit) == pinned
    torch.testing.assert_close(read_all(pinned), tiny_model().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", [FIRST, "config.json"])
def test_a_damaged_cache_is_noticed(commit, name):
    pinned = pin(REPO)
    blob = Checkpoint(REPO, pinned).path(name).resolve()
    blob.write_bytes(blob.read_bytes()[:-1] + b" ")
    with pytest.raises(QuantplanError, match=f"cached {name} .* Delete {blob}"):
        read_all(pinned)
    blob.unlink()
    assert EMBEDDING in read_all(pinned)


def break_hub(hub, monkeypatch, how):
    if how == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    elif how == "refusing":
        hub.shutdown()
        hub.server_close()
    else:
        hub.outages = [how] * 100


OUTAGES = {
    "offline": "HF_HUB_OFFLINE is set",
    "refusing": "cannot be reached",
    503: "Hub is down",
    429: "rate-limiting",
}


@pytest.mark.parametrize("how", OUTAGES)
@pytest.mark.parametrize("by_commit", [False, True])
def test_a_warm_cache_gives_the_same_pin_without_the_hub(hub, commit, monkeypatch, how, by_commit):
    pinned = pin(REPO)
    before = read_all(pinned)
    break_hub(hub, monkeypatch, how)
    assert pin(REPO, commit if by_commit else None) == pinned
    torch.testing.assert_close(read_all(pinned), before, rtol=0, atol=0)


@pytest.mark.parametrize("how", OUTAGES)
def test_a_cold_cache_says_why_the_hub_gave_nothing(hub, commit, monkeypatch, how):
    checkpoint = Checkpoint(REPO, pin(REPO))
    break_hub(hub, monkeypatch, how)
    with pytest.raises(QuantplanError, match=f"owner/other .* {OUTAGES[how]}"):
        pin("owner/other")
    with pytest.raises(QuantplanError, match=f"out of reach, the cached {REPO} lacks {FIRST}"):
        pin(REPO)
    for fetch in (lambda: checkpoint.head(FIRST, 8), lambda: checkpoint.path(FIRST)):
        with pytest.raises(QuantplanError, match=f"{FIRST} of {REPO} .* {OUTAGES[how]}"):
            fetch()


def test_a_short_rate_limit_is_waited_out(hub, commit, folder):
    checkpoint = Checkpoint(REPO, pin(REPO))
    hub.outages = [429, 503]
    assert read_manifest(checkpoint) == open_weights(folder).manifest
    assert not hub.outages


@pytest.mark.parametrize(
    ("source", "revision", "message"),
    [
        ("owner/gated", None, "owner/gated is gated.*hf auth login"),
        ("owner/missing", None, "owner/missing is neither a local path nor a Hub repository"),
        ("./no/such/folder", None, "neither a folder nor a Hub id"),
        (REPO, "v9", f"no {REPO} at revision v9"),
        (REPO, "f" * 40, f"no {REPO} at revision fff"),
    ],
)
def test_refusals_name_the_remedy(hub, commit, folder, source, revision, message):
    hub.publish("owner/gated", folder)
    hub.gated.add("owner/gated")
    with pytest.raises(QuantplanError, match=message):
        pin(source, revision)


def test_a_full_disk_leaves_no_half_file(commit, monkeypatch):
    def fill_up(url, file, **_):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    pinned = pin(REPO)
    with monkeypatch.context() as patch:
        patch.setattr(file_download, "http_get", fill_up)
        with pytest.raises(QuantplanError, match=f"{FIRST} of {REPO}: No space left"):
            Checkpoint(REPO, pinned).path(FIRST)
    assert EMBEDDING in read_all(pinned)


def test_two_runs_at_once_share_the_cache(commit):
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: read_all(pin(REPO)), range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_the_token_is_sent_and_never_kept(hub, commit, tmp_path, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    pinned = pin(REPO)
    hub.outages = [503] * 6
    with pytest.raises(QuantplanError) as failure:
        Checkpoint(REPO, pinned).head(FIRST, 8)
    read_all(pinned)
    assert hub.tokens == {f"Bearer {TOKEN}"}
    files = [path.read_text("latin-1") for path in tmp_path.rglob("*") if path.is_file()]
    written = [json.dumps(pinned), str(failure.value), caplog.text, *capfd.readouterr(), *files]
    assert not [text for text in written if TOKEN in text]


@pytest.mark.parametrize("honoured", [True, False])
def test_a_range_from_the_middle_of_a_file(hub, commit, folder, honoured):
    hub.honours_ranges = honoured
    data, snapshot = (folder / FIRST).read_bytes(), Snapshot(REPO, commit)
    for start, size in ((70_000, 66_000), (len(data) - 5, 50), (9, 0)):
        assert snapshot.read(FIRST, start, size) == data[start : start + size]


def test_masked_hashes_ask_for_a_login_even_with_every_file_cached(hub, commit):
    pinned = pin(REPO)
    read_all(pinned)
    hub.gated.add(REPO)
    with pytest.raises(QuantplanError, match=r"is gated.*hf auth login"):
        pin(REPO)
    assert open_weights(REPO).read(EMBEDDING).any()  # loading needs no hash
    pinned["files"][FIRST]["hash"] = "sha256:" + "*" * 64  # as an earlier release pinned it
    with pytest.raises(QuantplanError, match=r"is gated.*hf auth login.*pin it again"):
        read_all(pinned)


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("absent", ["LICENSE", "generation_config.json"])
def test_an_outage_never_shortens_a_pin(hub, folder, monkeypatch, listed, absent):
    (folder / "LICENSE").write_text("terms")
    hub.publish(REPO, folder)
    if listed:
        snapshot_download(REPO, ignore_patterns=[absent])
    else:
        for name in {path.name for path in folder.iterdir()} - {absent}:
            hf_hub_download(REPO, name)
    break_hub(hub, monkeypatch, 503)
    doubt = f"lacks {absent}" if listed else "does not say whether it holds all"
    with pytest.raises(Unreachable, match=doubt):
        pin(REPO)
    assert EMBEDDING in open_weights(REPO).entries  # loading records nothing
    break_hub(hub, monkeypatch, "offline")
    assert pin(REPO)["cached_files_only"]
    assert doubt in omissions(REPO)[-1]


def test_pinning_silently_keeps_the_proof_that_the_cache_is_complete(
    hub, commit, monkeypatch, caplog, capfd
):
    caplog.set_level(logging.WARNING)  # Python's default, which a test that ran Hydra has changed
    for name in describe(REPO)["files"]:
        hf_hub_download(REPO, name)
    capfd.readouterr()
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    pinned = pin(REPO)
    assert (caplog.text, *capfd.readouterr()) == ("", "", "")
    break_hub(hub, monkeypatch, "offline")
    assert pin(REPO) == pinned
    assert omissions(REPO) == [f"The Hub is out of reach; using the cached {REPO}."]


def test_a_real_model_is_skipped_only_when_it_is_not_served(hub, folder):
    (folder / "config.json").write_text("{}")
    hub.publish(REPO, folder)
    with pytest.raises(pytest.skip.Exception):
        require_published("owner/missing")
    with pytest.raises(BaseException, match="has no model_type") as raised:
        require_published(REPO)
    assert raised.type is QuantplanError
