"""Loading from the hub, whose client is replaced by a folder."""

import shutil
from unittest.mock import Mock

import pytest
import torch
from huggingface_hub import errors
from support import DATA, add_tokenizer, copy_checkpoint

from dlmengine import Engine, Pack, load_sae
from dlmengine.errors import LoadError


def failure(kind):
    """Its constructor differs between versions of the client."""
    return kind.__new__(kind)


class Hub:
    """One repository. The files in `broken` exist, but do not download."""

    def __init__(self, remote, cache):
        self.remote, self.cache, self.broken, self.revisions = remote, cache, set(), set()
        cache.mkdir(parents=True)

    def file(self, repo, name, **_):
        if not (self.remote / name).exists():
            raise failure(getattr(errors, "RemoteEntryNotFoundError", errors.EntryNotFoundError))
        if name in self.broken:
            raise errors.LocalEntryNotFoundError(f"no connection for {name}")
        return shutil.copy(self.remote / name, self.cache)

    def snapshot(self, repo, revision, allow_patterns, **_):
        self.revisions.add(revision)
        for name in allow_patterns:
            if (self.remote / name).exists():
                self.file(repo, name)
        return self.cache


@pytest.fixture
def hub(tmp_path, monkeypatch):
    remote = add_tokenizer(copy_checkpoint(DATA / "dream", tmp_path / "remote"))
    torch.save({}, remote / "pytorch_model.bin")
    for name in ("pytorch_model.bin.index.json", "vocab.json", "merges.txt"):
        (remote / name).write_text("{}")
    hub = Hub(remote, tmp_path / "models--owner--model/snapshots/commit")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", hub.file)
    monkeypatch.setattr("huggingface_hub.snapshot_download", hub.snapshot)
    return hub


def test_only_the_files_that_are_read_are_fetched_and_all_from_one_commit(hub):
    hub.broken = {"pytorch_model.bin", "pytorch_model.bin.index.json", "vocab.json", "merges.txt"}
    engine = Engine.load("owner/model", device="cpu")
    assert hub.revisions == {engine.identity.revision} == {"commit"}
    assert engine.digest == Engine.load(hub.remote, device="cpu").digest


@pytest.mark.parametrize(
    "name", ["model.safetensors.index.json", "model-00002-of-00004.safetensors", "tokenizer.json"]
)
def test_a_failed_download_never_falls_through_to_another_file(hub, name):
    hub.broken = {name}
    with pytest.raises(LoadError, match=f"owner/model.*no connection for {name}"):
        Engine.load("owner/model", device="cpu")
    assert not (hub.cache / "pytorch_model.bin").exists()


def test_a_repository_with_no_config_says_so(hub):
    (hub.remote / "config.json").unlink()
    with pytest.raises(LoadError, match=r"owner/model has no config\.json"):
        Engine.load("owner/model", device="cpu")


@pytest.mark.parametrize("load", [Engine.load, Pack.load, load_sae])
@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (errors.GatedRepoError, "owner/model is gated.*HF_TOKEN"),
        (errors.RepositoryNotFoundError, "owner/model is neither on disk nor.*spelling"),
        (errors.RevisionNotFoundError, "owner/model has no branch, tag or commit"),
    ],
)
def test_the_hubs_refusals_are_explained(monkeypatch, load, kind, message):
    for name in ("hf_hub_download", "snapshot_download"):
        monkeypatch.setattr(f"huggingface_hub.{name}", Mock(side_effect=failure(kind)))
    with pytest.raises(LoadError, match=message):
        load("owner/model")
