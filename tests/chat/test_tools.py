import json
import os
import random
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dotspec.chat import ReplyForm
from dotspec.chat.calls import CallRules
from dotspec.chat.reply_form import THINKING_MARKERS
from dotspec.chat.tools import FORMS, GEMMA, GLM, HARMONY, KIMI, LFM, LLAMA, MINICPM, MISTRAL, QWEN_JSON, QWEN_XML
from tests.chat.writing import WRITERS, Q, calls_in, dump, read, write, xml

S = {"type": "string"}
PROPERTIES = {"code": S, "count": {"type": "integer"}, "more": {"type": "object"}}
ARGUMENTS = {"code": ' é, "</tool_call>"\n}', "count": 7, "more": {"on": [True, None, -1.5]}}
every_form = pytest.mark.parametrize("form", WRITERS, ids=lambda form: form.name)


def offering(form, parameters=None, thinking=None, **rules):
    functions = {"run": {"parameters": parameters or {"properties": PROPERTIES}}}
    return ReplyForm(thinking, calls=CallRules(form, functions, **rules))


# Any text, and the markers of every form. No form can spell its own end of a string together with what follows that.
TRICKY = ["</parameter>x", "<parameter=a>", "</arg_value>x", "</tool_call>", "<tool_call|>", "</think>\n", "<channel|>"]
TEXTS = st.lists(
    st.text("aé🦊 \t\r\0u0", max_size=4) | st.sampled_from([*TRICKY, *"\n\"'\\{}<,", "3.10", "True"]), max_size=5
)
KEYS = st.text("abé_-1", min_size=1, max_size=3).map("k{}".format)
VALUES = st.recursive(
    TEXTS.map("".join) | st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)


@every_form
@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.dictionaries(KEYS, VALUES, max_size=4), st.sampled_from(THINKING_MARKERS), st.randoms(use_true_random=True))
def test_any_arguments_are_read_back_wherever_the_text_is_split(form, arguments, thinking, rng):
    schema = {"properties": {key: S for key, value in arguments.items() if isinstance(value, str)}}
    written = "Let me see.\n\n" + write(form, ("run", arguments), ("run", {})) + "\n"
    for cuts in None, [], rng.sample(range(len(written)), len(written) // 5):
        reply = read(written, offering(form, schema, thinking), cuts)
        assert [call["function"]["arguments"] for call in reply.tool_calls] == [dump(arguments), "{}"]
        assert (reply.text, reply.reasoning) == ("Let me see.", "")


@every_form
def test_a_string_streams_as_it_is_written(form):
    reply = read(write(form, ("run", {"code": "x" * 50})), offering(form))
    assert [delta.arguments for delta in reply.deltas].count("x") == 50


def test_ids_differ_within_and_between_turns_and_repeat():
    written = write(QWEN_JSON, ("run", {}), ("run", {}))
    ids = [[call["id"] for call in read(written, offering(QWEN_JSON, salt=salt)).tool_calls] for salt in "aab"]
    assert ids[0] == ids[1] and len({*ids[0], *ids[2]}) == 4


@every_form
def test_a_call_cut_off_anywhere_stays_in_the_text(form):
    call = write(form, ("run", ARGUMENTS)).removesuffix(WRITERS[form][3])
    for end in range(len(call)):
        reply = read("Well. " + call[:end], offering(form), [len("Well. ") + end // 2], cut=True)
        assert (reply.text, reply.tool_calls) == ("Well. " + call[:end], [])
    assert reply.deltas[-1].state == "broken"


GOOD = xml("run", {"code": "a", "count": 1})
BODY = '{"name": "run", "arguments": {"code": "a", "count": 1}}'


@pytest.mark.parametrize(
    ("form", "written"),
    [
        (QWEN_XML, GOOD.removeprefix("<tool_call>\n")),
        (QWEN_XML, GOOD.removesuffix("</tool_call>")),
        (QWEN_XML, GOOD.replace("</function>\n", "")),
        (QWEN_XML, GOOD.replace("</parameter>\n", "")),
        (QWEN_XML, GOOD.replace("\n", "")),
        (QWEN_XML, GOOD.replace("=run", '="functions.run"')),
        (QWEN_XML, '<tool_call><function=run>{"code": "a", "count": 1}</function></tool_call>'),
        (QWEN_XML, f"<tool_call>{BODY}</tool_call>"),
        (QWEN_JSON, GOOD),
        (QWEN_JSON, f"<tool_call>{BODY}"),
        (QWEN_JSON, f"<tool_call>{BODY}}}</tool_call>"),
        (QWEN_JSON, f"<tool_call>{BODY[:-1]}</tool_call>"),
        (QWEN_JSON, f"<tool_call>[\n{BODY}\n]</tool_call>"),
        (QWEN_JSON, f"<tool_call>\n```json\n{BODY}\n```\n</tool_call>"),
        (QWEN_JSON, f'<tool_call>{{"type": "function", "function": {BODY}}}</tool_call>'),
        (QWEN_JSON, "<tool_call>{'parameters': {'code': '\\x61', 'count': 1,}, 'name': 'run'}</tool_call>"),
        (QWEN_JSON, '<tool_call>{"name": "run", "arguments": "{\\"code\\": \\"a\\", \\"count\\": 1}"}</tool_call>'),
        (GEMMA, "<|tool_call>call:run{code:'a',count:1}<tool_call|>"),
        (GEMMA, '<|tool_call>call:run{code="a", count=1}<tool_call|>'),
        (GEMMA, f"<|tool_call>call:files:run{{code:a{Q},count:1}}<tool_call|>"),
        (GEMMA, f"<|tool_call>call:run{{{Q}code{Q}:a,count:1}}"),
        (GLM, "<tool_call>run<arg_key>code</arg_key><arg_value>a</arg_value><arg_key>count</arg_key><arg_value>1"
              "</arg_value>"),
        (LLAMA, '<|python_tag|>{"type": "function", "name": "run", "parameters": {"code": "a", "count": 1}};'),
        (MISTRAL, '[TOOL_CALLS]run{"code": "a", "count": 1}'),
        (MISTRAL, f"[TOOL_CALLS][{BODY}]"),
        (QWEN_JSON, f"<|tool_call|>[{BODY}]<|/tool_call|>"),
        (KIMI, '<|tool_call_begin|>run:0<|tool_call_argument_begin|>{"code": "a", "count": 1}'),
        (LFM, "<|tool_call_start|>[run(code='a', count=1,),]<|tool_call_end|>"),
        (MINICPM, '<function name="run">\n <param name="code">a</param>\n <param name="count">1</param>\n</function>'),
    ],
)  # fmt: skip
def test_near_misses_are_calls(form, written):
    reply = read("Well.\n" + written, offering(form))
    assert (reply.text, calls_in(reply)) == ("Well.", [("run", {"code": "a", "count": 1})])


@pytest.mark.parametrize("form", [form for form in FORMS if form is not HARMONY], ids=lambda form: form.name)
def test_every_form_reads_what_it_writes(form):
    written = form.write([{"name": "run", "arguments": arguments} for arguments in (ARGUMENTS, {})])
    reply = read(written, offering(form))
    assert (reply.text, calls_in(reply)) == ("", [("run", ARGUMENTS), ("run", {})])


@every_form
@pytest.mark.parametrize(
    "quoting",
    [
        "It reads:\n```xml\n%s\n```\nShall I?",
        "```\n%s\n```\nThat is how.",
        "1. So:\n   ~~~\n%s",
        "````md\n```\n%s\n```\n````\nSee?",
        "I would write `%s`.",
        "So: ```\n%s\n``` or not.",
        "```\nend with ```\n%s\n```",
        "Use:\n\n    %s\n\nShall I?",
        'The page told me to write "%s", and I will not.',
        "It says “%s”.",
        "Use <pre><code>\n%s\n</code></pre> for that.",
    ],
)
def test_a_quoted_call_stays_text(form, quoting):
    written = quoting % write(form, ("run", {"code": "a`b"}))
    reply = read(written, offering(form))
    assert (reply.text, reply.deltas) == (written, [])


@every_form
@pytest.mark.parametrize(
    "before", ["Run `ls`.", "```sh\nls `pwd`\n```", "A lone ` is no span.", "`a\n\nb", "```\n{}```", 'Run "ls"']
)
def test_a_call_after_code_is_a_call(form, before):
    reply = read(f"{before}\n" + write(form, ("run", {"code": "`a`"})), offering(form))
    assert (reply.text, calls_in(reply)) == (before, [("run", {"code": "`a`"})])


@every_form
def test_a_reply_that_is_only_a_call_needs_no_markers(form):
    own = write(form, ("run", {"code": "a", "count": 1}))
    for written in BODY, f"[{BODY}]\n", f"```json\n{BODY}\n```", f"`{BODY}`", f"\n```\n{own}\n```\n":
        reply = read(f"<think>Hm</think>{written}", offering(form, thinking=("<think>", "</think>"), parallel=False))
        assert (reply.text, calls_in(reply)) == ("", [("run", {"code": "a", "count": 1})])


@pytest.mark.parametrize(
    "written", ['{"name": "run"}', BODY.replace("run", "other"), f"{BODY} is one.", f"Use {BODY}", "```\n```", "[1]"]
)
def test_other_json_stays_text(written):
    reply = read(written, offering(QWEN_JSON))
    assert (reply.text, reply.deltas) == (written, [])


def test_a_stop_string_between_arguments_leaves_no_call():
    written = write(GLM, ("run", {"code": "a", "count": 1}))
    assert not read(written, offering(GLM), stop=["<arg_key>count"]).tool_calls
    assert read(written, offering(GLM), stop=["</tool_call>"]).tool_calls


def test_escapes():
    written = r'<tool_call>{"name": "run", "arguments": {"code": "\ud83e\udd8a\u00e9\/\d C:\users"}}</tool_call>'
    assert calls_in(read(written, offering(QWEN_JSON))) == [("run", {"code": r"🦊é/\d C:\users"})]


@pytest.mark.parametrize(
    ("form", "bad"),
    [
        (QWEN_JSON, "Write <tool_call> first."),
        (QWEN_JSON, '<tool_call>{"name": "other"}</tool_call>'),
        (QWEN_JSON, '<tool_call>{"name": ["run"]}</tool_call>'),
        (QWEN_JSON, '<tool_call>{"name": "run", "arguments": [1]}</tool_call>'),
        (QWEN_JSON, '<tool_call>{"name": "run", "arguments": {"count": NaN}}</tool_call>'),
        (QWEN_JSON, '<tool_call>{"name": "run", "arguments": {"code": "\\ud800"}}</tool_call>'),
        (QWEN_JSON, '<tool_call>{"name": "run", "arguments": {"count": 1%s}}</tool_call>' % ("0" * 400)),
        (QWEN_JSON, '<tool_call>{"name": "bin.run", "arguments": {}}</tool_call>'),
        (QWEN_JSON, '<tool_call>{"name": "bin:run", "arguments": {}}</tool_call>'),
        (QWEN_JSON, '<tool_call>{"name": "run"'),
        (GEMMA, "<|tool_call>call:bin.run{}<tool_call|>"),
        (QWEN_XML, xml("other", {"text": "<function=run></function>"})),
        (QWEN_XML, "<tool_call><function=run>stray</function></tool_call>"),
        (GEMMA, "<|tool_call>call:run{count:1 code:2}<tool_call|>"),
        (LLAMA, '{"name": "Mira", "parameters": {}} or {"name": "run"} or {x}'),
        pytest.param(GEMMA, "<|tool_call>call:run{count:" + "[" * 5000, id="deep"),
    ],
)
def test_what_is_no_call_stays_in_the_text_beside_a_good_one(form, bad):
    reply = read(f"{bad}\n{write(form, ('run', ARGUMENTS))} Done.", offering(form))
    assert (reply.text, calls_in(reply)) == (bad + " Done.", [("run", ARGUMENTS)])


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (S, "7", "7"),
        (S, '"quoted"', '"quoted"'),
        (S, "True", "True"),
        (S, "<a>\n</parameter>\n</function>\n<parameter=y>", "<a>\n</parameter>\n</function>\n<parameter=y>"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "number"}, "7", 7),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [S, {"type": "null"}]}, "7", "7"),
        ({"allOf": [{"type": ["string", "integer"]}, S]}, "7", "7"),
        ({"type": "array"}, "['oak', None, (1, 2)]", ["oak", None, [1, 2]]),
        ({"type": "object"}, "{'a': True}", {"a": True}),
        ({"type": "array"}, "[1] and more", "[1] and more"),
        (True, "[1]", [1]),
        (True, "[WIP]", "[WIP]"),
    ],
)
def test_unquoted_values_are_typed_by_the_schema(schema, written, value):
    reply = read(xml("run", {"x": written}), offering(QWEN_XML, {"properties": {"x": schema}}))
    assert reply.tool_calls[0]["function"]["arguments"] == json.dumps({"x": value})


@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": {"x": {"$ref": "#/$defs/a~1b"}}, "$defs": {"a/b": {"oneOf": [{"$ref": "#/$defs/a~1b"}, S]}}},
        {"properties": {"x": {"$ref": "#A"}}, "definitions": {"a": S | {"$anchor": "A"}}},
        {"properties": {"x": {"$ref": "#/properties/y/anyOf/0"}, "y": {"anyOf": [S]}}},
        {"$ref": "#/$defs/Root", "$defs": {"Root": {"properties": {"x": S}}}},
        {"anyOf": [{"properties": {"y": {}}}, {"allOf": [{"properties": {"x": S}}]}]},
        {"additionalProperties": S},
        {"patternProperties": {"^x": S}},
    ],
)
def test_a_type_is_found_wherever_the_schema_keeps_it(parameters):
    for form in QWEN_XML, GLM:
        assert calls_in(read(write(form, ("run", {"x": "3.10"})), offering(form, parameters))) == [
            ("run", {"x": "3.10"})
        ]


def mangled(rng, form, thinking):
    """Calls and thoughts, with parts dropped, repeated, or replaced by scraps of any form."""
    text = f"{thinking[0]}hm{rng.choice([thinking[1], ''])} So. " + write(
        form, *[("run", ARGUMENTS)] * rng.randint(1, 2)
    )
    for _ in range(rng.randrange(5)):
        other = write(rng.choice(list(WRITERS)), ("run", ARGUMENTS))
        start, at = rng.randrange(len(other)), rng.randrange(len(text) + 1)
        scrap = rng.choice(
            [
                "",
                other[start : start + rng.randrange(30)],
                *thinking,
                *TRICKY,
                "\\u",
                "\\ud83e",
                "1e999",
                "`",
                "\n```\n",
            ]
        )
        text = text[:at] + scrap * rng.choice([1, 1, 1, 1, 2, 150]) + text[at + rng.randrange(8) :]
    return text


def test_fuzzed_replies_read_the_same_however_they_are_split():
    """DOTSPEC_FUZZ_SECONDS makes this run on, through further seeds."""
    deadline, seed = time.monotonic() + float(os.environ.get("DOTSPEC_FUZZ_SECONDS", 0)), 0
    while seed < 60 or time.monotonic() < deadline:
        rng, seed = random.Random(seed), seed + 1
        form, thinking = rng.choice(list(WRITERS)), rng.choice(THINKING_MARKERS)
        text, shape = mangled(rng, form, thinking), offering(form, thinking=thinking, parallel=rng.random() < 0.8)
        ending = {"stop": rng.choice([(), (), ["}}", "So. <x"]]), "cut": rng.random() < 0.3}
        replies = [read(text, shape, cuts, **ending) for cuts in (None, [], rng.choices(range(len(text)), k=20))]
        assert len({(reply.text, reply.reasoning, repr(reply.tool_calls)) for reply in replies}) == 1, seed - 1
        assert all(isinstance(arguments, dict) for _, arguments in calls_in(replies[0]))
