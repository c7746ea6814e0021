import sys
from dataclasses import replace

import jsonschema
import numpy as np
import pytest

from dotspec.chat import ReplyForm
from dotspec.chat.calls import CallRules
from dotspec.chat.tools import FORMS, GEMMA, HARMONY, QWEN_JSON, QWEN_XML
from dotspec.constraints.budget import LimitError
from dotspec.constraints.constraint import constrain
from dotspec.errors import RequestError
from dotspec.options import Options
from dotspec.tokenizer import Tokenizer
from tests.chat.writing import WRITERS, calls_in, read, write
from tests.fixtures.vocabularies import THINK, byte_level

WORDS = [">\n", '":', '{"', "=r", "</"]
TOKENIZER = Tokenizer(byte_level(WORDS, user=[*THINK, "<tool_call>", '<|"|>']))
SPELLED = Tokenizer(byte_level(WORDS))
END = "<|im_end|>"
S = {"type": "string"}
SCHEMA = {
    "type": "object",
    "properties": {
        "code": S | {"description": "Any."},
        "note": S | {"minLength": 1, "maxLength": 2000},
        "day": S | {"format": "date"},
        "version": {"$ref": "#/$defs/Version"},
        "count": {"anyOf": [{"type": "integer", "minimum": 1, "maximum": 9}, {"type": "null"}]},
        "tag": {"type": ["string", "null"], "pattern": r"^[a-c]\d$"},
        "tree": {"$ref": "#/$defs/Tree"},
    },
    "required": ["code", "count"],
    "additionalProperties": False,
    "$defs": {
        "Version": {"enum": ["3.10", "3.11"]},
        "Tree": {
            "type": "object",
            "properties": {"on": {"type": "boolean"}, "kids": {"type": "array", "items": {"$ref": "#/$defs/Tree"}}},
            "additionalProperties": False,
        },
    },
}
VALID = {
    "code": 'a<b\n"é"</parameter>;',
    "version": "3.10",
    "count": None,
    "tag": "a1",
    "tree": {"kids": [{"on": True}]},
}
VALID = {"code": "", "note": "a<b"} | VALID  # in the order of the schema
WRONG = [
    {"note": ""},
    {"day": "2025-02-31"},
    {"version": "3.12"},
    {"count": 10},
    {"tag": "d1"},
    {"tree": {"on": 1}},
    {"other": 1},
]
every_form = pytest.mark.parametrize("form", WRITERS, ids=lambda form: form.name)


def holding(form, schema=SCHEMA, shape=None, options=None, **rules):
    functions = {"run": {"parameters": schema, "strict": True}, "run_free": {}}
    shape = replace(shape or ReplyForm(), calls=CallRules(form, functions, **rules))
    return constrain(TOKENIZER, len(TOKENIZER), shape, options or Options())


def follows(constraint, text, tokenizer=TOKENIZER):
    for token in tokenizer.encode(text):
        if (mask := constraint.allowed()) is not None and not mask[token]:
            return False
        constraint.advance(token)
    return True


def allows(constraint, text):
    fork = constraint.fork()
    allowed = follows(fork, text + END)
    assert fork._matchers or not fork._free, "the grammar ran into a limit and was dropped"
    return allowed


@every_form
def test_strict_tools_allow_all_text_and_valid_calls_and_nothing_else(form):
    constraint = holding(form)
    assert allows(constraint, 'No <tool> or {"name": "Mira"} is needed.')
    assert allows(constraint, "Well. " + write(form, ("run", VALID), ("run_free", {"a": [1, "b"], "c": "d"})) + " So.")
    for arguments in [{"code": "a"}, *(VALID | wrong for wrong in WRONG)]:
        assert not allows(constraint, write(form, ("run", arguments))), arguments


@pytest.mark.parametrize("form", [QWEN_XML, GEMMA], ids=lambda form: form.name)
def test_arguments_in_a_form_of_their_own_come_in_any_order(form):
    assert allows(holding(form), write(form, ("run", dict(reversed(VALID.items())))))


@pytest.mark.parametrize("form", [QWEN_XML, GEMMA], ids=lambda form: form.name)
def test_an_open_schema_takes_other_keys(form):
    constraint = holding(form, {"properties": {"a": {"type": "integer"}}, "additionalProperties": S})
    assert allows(constraint, write(form, ("run", {"ab": "x", "a": 1, "é": "y"})))
    assert not allows(constraint, write(form, ("run", {"a": "x"})))


def wander(constraint, seed):
    """Any allowed tokens, with a liking for those that close something."""
    rng, tokens = np.random.default_rng(seed), []
    weights = np.array([30 if TOKENIZER.piece(t)[:1] in b'\n<"]}' else 1 for t in range(len(TOKENIZER))])
    while not tokens or tokens[-1] not in TOKENIZER.end_tokens:
        chances = constraint.allowed() * weights
        tokens.append(int(rng.choice(len(chances), p=chances / chances.sum())))
        constraint.advance(tokens[-1])
        assert len(tokens) < 3000
    return TOKENIZER.decode(tokens[:-1])


SHORT = SCHEMA | {"properties": SCHEMA["properties"] | dict.fromkeys(["code", "note"], S | {"maxLength": 9})}
RICH = {"properties": {"day": S | {"format": "ipv4"}, "a b": {"const": 1}}, "required": ["day"], "maxProperties": 2}


@every_form
@pytest.mark.parametrize("schema", [SHORT, RICH | {"additionalProperties": False}], ids=["plain", "rich"])
def test_any_allowed_path_is_a_valid_call_when_one_is_required(form, schema):
    rules = CallRules(form, {"run": {"parameters": schema}}, required=True, parallel=False)
    constraint = constrain(TOKENIZER, len(TOKENIZER), ReplyForm(calls=rules), Options())
    assert not allows(constraint, "") and not allows(constraint, "No.")
    for seed in range(2):
        reply = read(wander(constraint.fork(), seed), constraint.form, [])
        ((name, arguments),) = calls_in(reply)
        jsonschema.validate(arguments, schema)
        assert (name, reply.text) == ("run", "")


@pytest.mark.parametrize(
    "form", [form for form in FORMS if form not in (*WRITERS, HARMONY)], ids=lambda form: form.name
)
def test_every_other_form_is_held_as_it_is_written(form):
    good, bad = ({"name": "run", "arguments": {"code": "a", "count": count}} for count in (1, 10))
    for constraint in holding(form), holding(form, required=True):
        assert allows(constraint, form.write([good, good]).lstrip())
        assert not allows(constraint, form.write([good, bad]).lstrip())


def test_a_call_in_a_thought_is_held_too_and_a_mention_is_not():
    constraint = holding(QWEN_XML, shape=ReplyForm(THINK, opened=True))
    assert allows(constraint, "I need <tool_call> tags. " + write(QWEN_XML, ("run", VALID)))
    assert not allows(constraint, "Hm. " + write(QWEN_XML, ("run", {})))
    assert not allows(constraint, "Hm.</think>" + write(QWEN_JSON, ("run", {})))  # which the reader would forgive


def test_beside_a_schema_the_reply_is_calls_or_an_answer():
    call, options = write(QWEN_XML, ("run", VALID)), Options(json_schema={"type": "array"})
    constraint = holding(QWEN_XML, shape=ReplyForm(THINK, opened=True), options=options)
    verdicts = [allows(constraint, "Hm.</think>\n\n" + text) for text in (call, "[1]", "{}", "No.", call + "[1]")]
    assert verdicts == [True, True, False, False, False]


@pytest.mark.parametrize("bad", [{"not": {"minLength": 2}}, {"pattern": "(?<=a)b"}, {"$ref": "#/missing"}])
def test_a_schema_that_cannot_be_enforced_frees_only_its_own_tool(bad):
    functions = {"run": {"parameters": SCHEMA, "strict": True}, "odd": {"parameters": {"properties": {"a": S | bad}}}}
    for required in False, True:
        functions["odd"]["strict"] = True
        shape = ReplyForm(calls=CallRules(QWEN_XML, functions, required))
        constraint = constrain(TOKENIZER, len(TOKENIZER), shape, Options())
        assert allows(constraint, write(QWEN_XML, ("odd", {"a": "ab"}), ("run", VALID)))
        assert not allows(constraint, write(QWEN_XML, ("run", {})))


@pytest.mark.parametrize("form", [QWEN_JSON, QWEN_XML, GEMMA], ids=lambda form: form.name)
def test_a_hundred_tools(form):
    functions = {f"run{i}": {"parameters": SCHEMA | {"title": str(i)}, "strict": True} for i in range(100)}
    constraint = constrain(TOKENIZER, len(TOKENIZER), ReplyForm(calls=CallRules(form, functions)), Options())
    assert allows(constraint, write(form, ("run99", VALID))) and not allows(constraint, write(form, ("run99", {})))


def test_a_schema_past_a_limit_is_refused_only_when_a_call_is_demanded():
    huge = {"properties": {"a": S | {"pattern": "a" * 10**6}}}
    assert allows(holding(QWEN_XML, huge), write(QWEN_XML, ("run", {"a": "b"})))
    with pytest.raises(LimitError):
        holding(QWEN_XML, huge, required=True)


def test_fixed_text_is_offered_to_the_drafter():
    constraint = holding(QWEN_XML, required=True)
    assert follows(constraint, "<tool_call>\n<f")
    assert TOKENIZER.decode(constraint.forced()) == "unction=ru"


def test_only_a_required_call_needs_llguidance(monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    shape = ReplyForm(calls=CallRules(QWEN_XML, {"run": {"strict": True}}))
    assert constrain(SPELLED, len(SPELLED), shape, Options()).allowed() is None
    assert constrain(SPELLED, len(SPELLED), ReplyForm(THINK, True, budget=0), Options()).allowed().sum() == 1
    with pytest.raises(RequestError, match=r"dotspec\[constrain\]"):
        holding(QWEN_XML, required=True)


@pytest.mark.parametrize("tokenizer", [TOKENIZER, SPELLED], ids=["whole", "spelled"])
@pytest.mark.parametrize("options", [Options(), Options(regex="Yes")], ids=["free", "constrained"])
@pytest.mark.parametrize("opened", [True, False])
def test_a_thought_ends_with_its_budget(tokenizer, options, opened):
    constraint = constrain(tokenizer, len(tokenizer), ReplyForm(THINK, opened, budget=3), options)
    assert follows(constraint, "" if opened else "<think>", tokenizer)
    assert follows(constraint.fork(), "a</think>Yes" + END, tokenizer)
    assert not follows(constraint.fork(), "abc", tokenizer)
    assert follows(constraint, "ab", tokenizer) and constraint.forced() == tokenizer.encode("\n</think>")
    assert follows(constraint, "\n", tokenizer) and constraint.forced() == tokenizer.encode("</think>")
    assert follows(constraint, "</think>", tokenizer) and follows(constraint, "\n\n", tokenizer)
    assert not follows(constraint.fork(), "<think>", tokenizer)
    assert follows(constraint, "Yes" + END, tokenizer)
