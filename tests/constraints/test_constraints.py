import gc
import json
import re
import sys
import weakref

import jsonschema
import numpy as np
import pytest

from dotspec.chat import Reply, ReplyForm
from dotspec.constraints.constraint import Constraint
from dotspec.errors import RequestError
from dotspec.tokenizer import Tokenizer
from tests.fixtures.vocabularies import THINK, byte_level, gemma4, sentencepiece

WORDS = ["\n\n", '{"', "yes", "</", "think", ">\n", ">{", ">x"]
WHOLE = Tokenizer(byte_level(WORDS, user=THINK, padding=3))  # each marker is a token
SPELLED = Tokenizer(byte_level(WORDS))  # markers take several tokens, and some tokens run past their end
RAW, OPTIONAL, OPENED = ReplyForm(), ReplyForm(THINK), ReplyForm(THINK, opened=True)
SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "string", "maxLength": 3}, "b": {"type": "array", "items": {"enum": [1, 2]}}},
    "required": ["a", "b"],
    "additionalProperties": False,
}


def constrain(form=RAW, tokenizer=WHOLE, **source):
    return Constraint(tokenizer, len(tokenizer) + 5, form, **source)


def follows(constraint, tokens):
    for token in tokens:
        mask = constraint.allowed()
        if mask is not None and not mask[token]:
            return False
        constraint.advance(token)
    return True


def accepts(constraint, text):
    return follows(constraint, WHOLE.encode(text + "<|im_end|>"))


def wander(tokenizer, constraint, script, seed):
    """The reply of a model that writes the script as far as it may, and then any allowed token."""
    rng, reply, script = np.random.default_rng(seed), Reply(tokenizer, constraint.form), tokenizer.encode(script)
    for _ in range(500):
        mask = constraint.allowed()
        if script and (mask is None or mask[script[0]]):
            token = script.pop(0)
        elif mask is None or mask.mean() > 0.97:  # thinking, with nothing left to say
            token, *script = tokenizer.encode(constraint.form.thinking[1])
        else:
            token, script = int(rng.choice(np.flatnonzero(mask))), []
        constraint.advance(token)
        if token in tokenizer.end_tokens:
            reply.finish()
            return reply
        reply.add(token)
    raise AssertionError("the reply did not end")


@pytest.mark.parametrize("tokenizer", [WHOLE, SPELLED], ids=["whole", "spelled"])
@pytest.mark.parametrize(
    ("form", "script"),
    [(RAW, ""), (OPTIONAL, ""), (OPTIONAL, "<think>hm</think>\n\n"), (OPENED, "hm</think>x"), (OPENED, "hm</think>\n")],
)
def test_any_allowed_path_gives_a_matching_answer(tokenizer, form, script):
    for seed in range(8):
        reply = wander(tokenizer, constrain(form, tokenizer, json_schema=SCHEMA), script, seed)
        jsonschema.validate(json.loads(reply.text), SCHEMA)
        for regex in ("yes|né", r"[ \n][ab]{2} ", "<t[a-z]>", "(<think>)?a?"):
            reply = wander(tokenizer, constrain(form, tokenizer, regex=regex), script, seed)
            assert re.fullmatch(regex, reply.text)
            assert reply.reasoning.startswith("hm") or "hm" not in script or regex[0] in "<("


@pytest.mark.parametrize(
    ("metadata", "form", "script"),
    [
        (gemma4(["thought"]), ReplyForm(("<|channel>thought", "<channel|>")), "<|channel>thought\nhm<channel|>"),
        (sentencepiece({"▁a": -1}), RAW, ""),
    ],
)
def test_other_schemes(metadata, form, script):
    tokenizer = Tokenizer(metadata)
    reply = wander(tokenizer, constrain(form, tokenizer, regex="é a▁[0-9]"), script, 0)
    assert re.fullmatch("é a▁[0-9]", reply.text)
    assert reply.reasoning == ("hm" if script else "")


def test_thinking_is_free_and_the_answer_is_not():
    constraint = constrain(OPENED, regex="yes")
    assert set(np.flatnonzero(~constraint.allowed())) == constraint._tokenizer.end_tokens  # an answer must follow
    assert follows(constraint, WHOLE.encode("no <b></think>"))
    assert accepts(constraint.fork(), "\n\nyes")
    assert not accepts(constraint.fork(), "\n" * 9 + "yes")
    assert not accepts(constraint.fork(), "no")
    assert not accepts(constraint.fork(), "")


def test_json_may_be_formatted_but_cannot_run_away():
    value = {"a": "x", "b": [1, 2]}
    for layout in ({}, {"indent": 2}, {"indent": "\t"}, {"separators": (",", ":")}):
        assert accepts(constrain(json_schema=json.dumps(SCHEMA)), json.dumps(value, **layout))
    for blank in " \n\t":
        assert not follows(constrain(json_schema=SCHEMA), WHOLE.encode("{" + blank * 40))


@pytest.mark.parametrize("grammar", ['root ::= "a" [0-9]+', 'start: "a" /[0-9]+/'])
def test_grammars_in_gbnf_and_lark(grammar):
    assert accepts(constrain(grammar=grammar), "a12")
    assert not accepts(constrain(grammar=grammar), "a")


def test_special_and_padding_tokens_are_never_text():
    mask = constrain(regex="(?s).+").allowed()
    assert mask.shape == (len(WHOLE) + 5,)
    assert not mask[min(WHOLE.special_ids) :].any()


def test_only_end_tokens_follow_the_end():
    constraint = constrain(regex="a+")
    assert accepts(constraint, "a")
    for token in [*WHOLE.end_tokens, 0]:
        assert constraint.finished
        assert set(np.flatnonzero(constraint.allowed())) == WHOLE.end_tokens
        constraint.advance(token)


def test_a_model_without_end_tokens_finishes():
    tokenizer = Tokenizer(byte_level(control=[]))
    constraint = constrain(RAW, tokenizer, regex="ab")
    for token in tokenizer.encode("ab"):
        assert not constraint.finished
        constraint.advance(token)
    assert constraint.finished
    assert not constraint.allowed().any()


@pytest.mark.parametrize("guess", [WHOLE.encode("b")[0], len(WHOLE) - 1, len(WHOLE), len(WHOLE) + 3])
def test_a_fork_may_guess_wrongly_and_leaves_the_original_alone(guess):
    constraint = constrain(regex="a[0-9]c")
    fork = constraint.fork()
    assert follows(fork, WHOLE.encode("a1"))
    fork.advance(guess)
    assert fork.finished
    assert accepts(constraint, "a2c")


@pytest.mark.parametrize(
    "source",
    [
        {},
        {"regex": "a", "grammar": "start: /a/"},
        {"regex": "("},
        {"regex": 7},
        {"regex": "\ud800"},
        {"regex": "[a&&b]"},
        {"grammar": "root ::= missing"},
        {"grammar": "start: missing"},
        {"grammar": ""},
        {"json_schema": "{"},
        {"json_schema": "[1]"},
        {"json_schema": {"type": "wizard"}},
        {"json_schema": {"const": object()}},
        {"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}},
        {"json_schema": {"$ref": "#/missing"}},
    ],
)
def test_bad_constraints_are_refused_at_once(source):
    with pytest.raises(RequestError, match=next(iter(source), "exactly one")):
        constrain(**source)


def test_without_llguidance_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(RequestError, match=r"dotspec\[constrain\]"):
        constrain(regex="a")


def test_the_cache_does_not_keep_a_tokenizer_alive():
    tokenizer = Tokenizer(byte_level())
    constrain(RAW, tokenizer, regex="a")
    reference = weakref.ref(tokenizer)
    del tokenizer
    gc.collect()
    assert reference() is None


def written_by(liking, constraint):
    """The text of a model that always writes the first allowed character of `liking`, and else ends."""
    tokens = [WHOLE.encode(character)[0] for character in liking]
    text = ""
    while allowed := [token for token in tokens if constraint.allowed()[token]]:
        constraint.advance(allowed[0])
        text += WHOLE.decode(allowed[:1])
        assert len(text) < 400
    assert constraint.allowed()[min(WHOLE.end_tokens)]
    return text


@pytest.mark.parametrize(
    ("schema", "liking", "expected"),
    [
        ({}, "0.", "0." + "0" * 32),
        ({"type": "integer"}, "9", "9" * 64),
        ({"type": "array", "items": {"type": "number"}}, "[1.e]", f"[{'1' * 64}.{'1' * 32}e111]"),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 1}, "0.1", "0." + "0" * 32 + "1"),
        ({"type": "string", "maxLength": 99}, '7"', '"' + "7" * 99 + '"'),
    ],
)
def test_a_number_has_a_bound_on_its_digits_and_a_string_has_none(schema, liking, expected):
    assert written_by(liking, constrain(json_schema=schema)) == expected


def test_a_regex_keeps_all_its_digits():
    assert written_by("7", constrain(regex="[0-9]{1,99}")) == "7" * 99
    assert written_by("7", constrain(grammar='start: %json {"type": "integer"}')) == "7" * 64
