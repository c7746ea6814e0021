"""`head=`: trained heads and borrowed ones. Nothing here needs torch."""

import json
import sys
from pathlib import Path

import pytest

import dotspec
from dotspec import DotspecError, ModelError, RequestError
from dotspec.cli import main
from dotspec.engine.discovery import find_models
from dotspec.kernels.tape import Backend
from dotspec.train import head_file, train_head
from dotspec.train.material import checksum, own_tasks
from dotspec.train.prompts import SHARES, Prompts
from tests.decoders.steering import outcome
from tests.decoders.zoo import some_tokens
from tests.fixtures.comparing import INT8_LIMIT, error
from tests.fixtures.synthetic_gguf import build_model, write_model
from tests.train.heads import EVERY_FAMILY, engine_logits, expected_logits, write_random_head

SHIPPED = Path(__file__).parents[2] / "dotspec/data/heads/smollm2-360m-instruct.gguf"


@pytest.fixture
def head(zoo, tmp_path):
    return write_random_head(tmp_path / "head.gguf", zoo.engine("llama").model)


@pytest.mark.parametrize(("family", "backend"), [*((f, "numba") for f in EVERY_FAMILY), ("llama", "numpy")])
def test_a_trained_head_drafts_what_the_reference_does(tmp_path, monkeypatch, family, backend):
    path = write_model(tmp_path / "m.gguf", family)
    with dotspec.load(path, threads=1, mtp=False) as plain:
        head = write_random_head(tmp_path / "head.gguf", plain.model)
    with dotspec.load(path, head=head, threads=1, backend=backend) as engine:
        for prompt in [97], some_tokens(58):
            text = prompt + engine.generate(prompt, draft_tokens=0, max_tokens=13, ignore_eos=True).tokens
            rounds = engine_logits(engine, monkeypatch, prompt, text)
            assert len(rounds) == 3
            for known, logits in rounds.items():
                assert error(logits, expected_logits(head, engine, text, known)) < INT8_LIMIT
        first = len(prompt) + 1
        assert error(rounds[first], expected_logits(head, engine, text, first, shift=0)) > 3 * INT8_LIMIT


@pytest.mark.parametrize("argument", ["head", "draft"])
def test_it_changes_no_token_alone_in_a_batch_or_from_a_snapshot(zoo, head, argument):
    options = {"max_tokens": 20, "temperature": 1, "seed": 3, "logprobs": 1, "draft_tokens": 3, "trace": True}
    prompts = [some_tokens(70), some_tokens(5, 1)]
    with zoo.load("llama", **{argument: head}) as engine:
        cold = [engine.generate(prompt, **options) for prompt in prompts]
        for prompt, first, again in zip(prompts, cold, engine.generate_batch(prompts, **options), strict=True):
            assert outcome(first) == outcome(again) == outcome(engine.generate(prompt, **options | {"draft_tokens": 0}))
            assert first.stats.mode == "mtp" and again.stats.cached_tokens == len(prompt)
            assert [round.guesses for round in first.rounds] == [round.guesses for round in again.rounds]


@pytest.mark.parametrize("knobs", [{"quant": "Q8_0"}, {"seed": 5}, {"padding": 40}], ids=str)
def test_another_quantization_or_a_fine_tune_takes_it(zoo, head, knobs):
    with zoo.load("llama", knobs, head=head) as engine:
        assert engine.generate("abc", max_tokens=5, draft_tokens=2).stats.drafted


@pytest.mark.parametrize("knobs", [{"width": 128}, {"layers": 3}, {"family": "qwen2"}], ids=str)
def test_another_shape_is_refused_by_name(zoo, head, knobs):
    with pytest.raises(ModelError, match=r"head\.gguf is a head for .*another shape: that is llama with 2 layers"):
        zoo.load("llama", knobs, head=head)


def test_another_vocabulary_is_refused_but_a_renamed_control_token_is_not(zoo, head, tmp_path):
    def with_tokens(edit):
        file = build_model("llama", layers=2)
        edit(file.metadata["tokenizer.ggml.tokens"])
        return dotspec.load(file.write(tmp_path / f"{id(file)}.gguf"), head=head, threads=1)

    def swap(tokens):
        tokens[97], tokens[98] = tokens[98], tokens[97]

    with pytest.raises(ModelError, match="vocabulary"):
        with_tokens(swap)
    with_tokens(lambda tokens: tokens.__setitem__(tokens.index("<|im_start|>"), "<|turn|>")).close()


def test_a_later_format_asks_for_an_upgrade_and_a_head_is_no_model(zoo, head, monkeypatch):
    with pytest.raises(ModelError, match="--head"):
        dotspec.load(head)
    monkeypatch.setattr(head_file, "FORMAT_VERSION", 2)
    with pytest.raises(ModelError, match=r"format 2.*Upgrade"):
        zoo.load("llama", head=write_random_head(head, zoo.engine("llama").model))


def test_a_fine_tune_borrows_a_whole_models_head_and_reads_none_of_its_trunk(zoo):
    options = {"max_tokens": 20, "draft_tokens": 3, "trace": True, "drafter": "mtp"}
    with zoo.load("hybrid", {"heads": 0}, head=zoo.path("hybrid")) as engine:
        borrowed, own = (each.generate("abc", **options) for each in (engine, zoo.engine("hybrid")))
        assert [round.guesses for round in borrowed.rounds] == [round.guesses for round in own.rounds]
    planned = find_models(zoo.path("hybrid", heads=0), None, zoo.path("hybrid"), True, Backend(compiled=False))
    assert {name.split(".")[1] for name in planned.weights[1].matrices} == {str(len(planned.model.blocks))}


@pytest.mark.parametrize(
    ("donor", "knobs", "message"),
    [
        ("hybrid", {"heads": 0}, "no head to lend"),
        ("hybrid", {"layers": 2}, "another shape"),
        ("hybrid", {"width": 128}, "width 128"),
        ("latent", {}, "deepseek2"),
    ],
)
def test_a_model_that_cannot_lend_is_refused(zoo, donor, knobs, message):
    with pytest.raises(ModelError, match=message):
        zoo.load("hybrid", head=zoo.path(donor, **knobs))


def test_a_head_goes_with_a_draft_model_but_not_with_another_head(zoo, head):
    with zoo.load("llama", head=head, draft=zoo.path("qwen2")) as engine:
        assert [engine.generate("a", max_tokens=2, drafter=d).stats.mode for d in ("auto", "mtp")] == ["model", "mtp"]
    with pytest.raises(RequestError, match="only one"):
        zoo.load("llama", head=head, draft=head)


def test_inspect_shows_the_shipped_head_which_is_of_format_1(capsys):
    assert SHIPPED.stat().st_size < 15e6 and main(["inspect", str(SHIPPED), "--json"]) == 0
    card = json.loads(capsys.readouterr().out)["trained_head"]
    assert (card["format_version"], card["model_name"], card["model_layers"]) == (1, "SmolLM2-360M-Instruct", 32)
    assert main(["inspect", str(SHIPPED)]) == 0
    shown = capsys.readouterr().out
    assert f"{card['acceptance'][0]:.0%}, " in shown and f"{len(card['favourites']):,} tokens" in shown


@pytest.mark.download
def test_the_shipped_head_drafts_for_smollm2():
    messages = [{"role": "user", "content": "What should I know before adopting a parrot?"}]
    with dotspec.load("hf:HuggingFaceTB/SmolLM2-360M-Instruct", head=SHIPPED) as engine:
        reply = engine.chat(messages, max_tokens=96, drafter="mtp", draft_tokens=1)
        assert reply.tokens == engine.chat(messages, max_tokens=96, draft_tokens=0).tokens
    assert reply.stats.accepted > 0.3 * reply.stats.drafted


def test_without_torch_the_extra_is_named(zoo, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(DotspecError, match=r"dotspec\[train\]"):
        train_head(zoo.path("llama"), tmp_path / "head.gguf", minutes=1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("content", [b"", b"my notes", None], ids=["empty", "text", "a model"])
def test_a_file_that_is_not_a_trained_head_is_left_alone(zoo, tmp_path, content):
    content = zoo.path("llama").read_bytes() if content is None else content
    (out := tmp_path / "head.gguf").write_bytes(content)
    with pytest.raises(RequestError, match=r"already exists.*--force"):
        train_head(zoo.path("llama"), out, minutes=1)
    assert out.read_bytes() == content


def test_bad_arguments_are_refused_before_the_model_is_opened(tmp_path):
    (tmp_path / "empty.txt").write_text("\ufeff \r\n", encoding="utf-8")
    for given, message in [
        ({"text": tmp_path / "empty.txt"}, "empty.txt is empty"),
        ({"prompts": tmp_path / "empty.txt"}, "no prompts"),
        ({"text": []}, "text must be"),
        ({"text": ""}, "text must be"),
        ({"prompts": ["a", 3]}, "prompts must be"),
        ({"minutes": 0}, "minutes"),
        ({"minutes": float("nan")}, "minutes"),
        ({"disk_mb": 0}, "disk_mb"),
    ]:
        with pytest.raises(RequestError, match=message):
            train_head("no such model", tmp_path / "head.gguf", **given)


def test_a_text_is_cut_into_passages_with_nothing_lost():
    text = "A line of a paragraph.\n" * 50 + "\n" + "word " * 700 + "x" * 4000
    passages = [task.text for task in own_tasks(None, [text])]
    assert "".join(passages) == text and max(map(len, passages)) <= 1502 and passages[0].endswith(".\n\n")


def test_held_out_prompts_use_other_wordings_and_every_slot_is_filled():
    own = own_tasks([f"Question {number}?" for number in range(30)], None)
    trained, held = Prompts(own, seed=0), Prompts(own, held_out=True, seed=0)
    for name in SHARES:
        assert held.sections[name] and not set(held.sections[name]) & set(trained.sections[name])
    assert len(held.own) == 3 and not [task for task in held.own if task in trained.own]
    texts = [next(trained).text for _ in range(20_000)]
    assert len(set(texts)) > 3000 and not [text for text in texts if "{name}" in text or " | " in text]


def test_the_checksum_that_names_stored_chats_stays_as_released():
    assert (checksum([]), checksum(own_tasks(["Why?", "It's"], ["Zoë\n"]))) == (223132457, 873373810)
