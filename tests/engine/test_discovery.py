"""Which drafter a model gets when none is named."""

import logging
import shutil

import gguf
import numpy as np
import pytest

import dotspec
from dotspec import ModelError, hub
from dotspec.engine import discovery
from dotspec.engine.inspection import inspect
from dotspec.engine.pairings import PAIRINGS, Pairing
from dotspec.gguf_loader import GGUFFile
from dotspec.models import FAMILIES
from dotspec.train.head_file import read_head, write_head
from tests.fixtures.synthetic_gguf import write_assistant
from tests.train.heads import write_random_head

SIBLING, GENERAL = "hf:lab/sibling", "hf:lab/general"


@pytest.fixture
def model(zoo, tmp_path):
    (tmp_path / "models").mkdir()
    return shutil.copy(zoo.path("llama"), tmp_path / "models/my model.gguf")


@pytest.fixture
def store(zoo, model, tmp_path, monkeypatch):
    """A hub that serves the model and two drafters. Holds the names that have been downloaded."""

    class Store(dict):
        served = {SIBLING: zoo.path("qwen2"), GENERAL: zoo.path("qwen3")}  # noqa: RUF012

        def fetch(self, name, purpose):
            if name not in self.served:
                raise ModelError("The hub refused it.")
            return self.setdefault(name, self.served[name])

    store, resolve = Store(), hub.resolve
    monkeypatch.setenv("DOTSPEC_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(
        discovery, "PAIRINGS", [Pairing(SIBLING, 1e3, "llama", "qwen2", 0.6), Pairing(GENERAL, 1e3, "llama")]
    )
    monkeypatch.setattr(hub, "resolve", lambda name: model if name == "hf:lab/model" else resolve(name))
    monkeypatch.setattr(hub, "companion", lambda name: None)
    monkeypatch.setattr(hub, "fetch", store.fetch)
    monkeypatch.setattr(hub, "stored", store.get)
    return store


def chosen(source, **settings):
    """The mode and the reason, on which `load` and `inspect` must agree."""
    with dotspec.load(source, threads=1, **settings) as engine:
        reply = engine.generate("abc", max_tokens=6)
        assert reply.tokens == engine.generate("abc", max_tokens=6, draft_tokens=0).tokens
    speculation = inspect(source, **settings)["speculation"]
    assert (speculation["default"], speculation["reason"]) == (reply.stats.mode, reply.stats.reason)
    return reply.stats.mode, reply.stats.reason


def trained(zoo, path, acceptance):
    path.parent.mkdir(parents=True, exist_ok=True)
    card, weights = read_head(write_random_head(path, zoo.engine("llama").model))
    card.acceptance = acceptance
    write_head(path, card, weights)
    return path


def test_every_family_has_the_general_drafter_at_least():
    assert set(FAMILIES) <= {name for row in PAIRINGS if row.context for name in row.architectures.split()}


def test_only_a_hub_name_or_pull_downloads_and_a_path_then_uses_what_is_stored(model, store, caplog):
    mode, reason = chosen(model)
    assert mode == "lookup" and not store and reason.endswith(f"dotspec pull '{model}'")
    assert [record.levelno for record in caplog.records] == [logging.WARNING] and caplog.messages[0] in reason
    assert inspect(model, download=True)["draft"]["architecture"] == "qwen2"
    assert chosen(model) == ("model", f"the draft model {SIBLING} is paired with this model (measured)")
    store.clear()
    assert chosen("hf:lab/model", draft=None)[0] == "lookup" and not store
    assert chosen("hf:lab/model")[0] == "model" and list(store) == [SIBLING]


def test_a_drafter_that_cannot_be_had_never_stops_the_model(store, monkeypatch, caplog):
    del store.served[SIBLING]
    assert chosen("hf:lab/model") == (
        "model",
        f"the draft model {GENERAL} is paired with this model (not yet measured)",
    )
    del store.served[GENERAL]
    mode, reason = chosen("hf:lab/model")
    assert mode == "lookup" and f"{GENERAL} cannot be had" in reason and "The hub refused it" in caplog.text
    assert "could not be downloaded" in inspect("hf:lab/model", download=True)["problem"]  # for `pull` it is an error


def test_nor_does_one_that_is_damaged_or_too_large(zoo, store, tmp_path, monkeypatch):
    store.served[SIBLING] = shutil.copy(zoo.path("qwen2"), tmp_path / "damaged.gguf")
    reader = gguf.GGUFReader(store.served[SIBLING], "r+")
    next(tensor for tensor in reader.tensors if "ffn_up" in tensor.name).data.reshape(-1)[0] = np.nan
    reader.data.flush()
    with dotspec.load("hf:lab/model", threads=1) as engine:
        assert "damaged.gguf could not be loaded" in engine.generate("abc", max_tokens=3).stats.reason
    store.clear()
    monkeypatch.setattr(discovery, "BYTES_PER_PARAMETER", 1e12)
    assert "would not fit in memory" in chosen("hf:lab/model")[1] and not store


def test_a_model_with_no_drafter_of_a_tenth_its_size_is_told_to_train_one(model, store, monkeypatch):
    monkeypatch.setattr(discovery, "PAIRINGS", PAIRINGS)
    assert chosen("hf:lab/model")[1].endswith("dotspec train-head hf:lab/model") and not store


def test_a_trained_head_is_found_in_the_store_beside_the_model_and_in_the_package(
    zoo, model, store, monkeypatch, tmp_path
):
    shipped = trained(zoo, tmp_path / "shipped.gguf", [0.5])
    monkeypatch.setattr(hub, "shipped_heads", lambda real=hub.shipped_heads: [*real(), shipped])
    assert chosen(model) == ("mtp", "the MTP head shipped.gguf comes with dotspec")
    trained(zoo, hub.head_path(GGUFFile(model)), [0.5])
    assert chosen(model)[1].endswith("was trained here")
    trained(zoo, model.with_name("out.gguf"), [0.5])
    assert chosen(model)[1] == "the MTP head out.gguf lies beside the model"
    assert chosen(model, head=None)[0] == "lookup"


@pytest.mark.parametrize(("acceptance", "mode"), [([0.3, 0.1], "model"), ([0.99, 0.98, 0.97], "mtp")])
def test_of_a_trained_head_and_a_draft_model_the_faster_is_taken(zoo, model, store, monkeypatch, acceptance, mode):
    monkeypatch.setattr(discovery, "PAIRINGS", [Pairing(SIBLING, 1e3, "llama", acceptance=0.3)])
    trained(zoo, hub.head_path(GGUFFile(model)), acceptance)
    assert chosen("hf:lab/model")[0] == mode and bool(store) == (mode == "model")


def test_a_published_head_beside_the_file_is_used_and_what_does_not_fit_is_passed_over(zoo, tmp_path, store):
    path = shutil.copy(zoo.path("window"), tmp_path / "gemma-Q8_0.gguf")
    (tmp_path / "mtp-gemma-Q8_0.gguf").write_bytes(b"GGUF, but cut off")
    shutil.copy(zoo.path("hybrid"), tmp_path / "gemma-MTP-Q8_0.gguf")
    assert chosen(path)[0] == "lookup"
    write_assistant(tmp_path / "gemma-assistant-F16.gguf")
    assert chosen(path) == ("mtp", "the MTP head gemma-assistant-F16.gguf lies beside the model")


def test_what_is_named_or_the_models_own_head_comes_first(zoo, model, store):
    assert chosen("hf:lab/model", draft=zoo.path("hybrid"))[1].endswith("was given") and not store
    assert chosen(zoo.path("hybrid"), draft=None, head=None) == ("mtp", "the model has an MTP head")
