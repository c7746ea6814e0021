import copy

import pytest

from dotspec.chat import ChatTemplate, ReplyForm, sandbox
from dotspec.chat.tools import GEMMA, QWEN_JSON, QWEN_XML
from dotspec.errors import RequestError
from dotspec.tokenizer import Tokenizer
from tests.fixtures.vocabularies import THINK, byte_level, gemma4

TOKENIZER = Tokenizer(byte_level(["\n\n"], user=THINK))
PLAIN = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant:"
# Strict about system messages, opens the thinking itself, and keeps an empty block only in turns that call a tool.
THINKER = r"""
{%- if tools %}{{ 'Call <tool_call><function=NAME> with ' ~ tools | tojson }}{% endif %}
{%- for m in messages %}
  {%- if m.role == 'system' and not loop.first %}{{ raise_exception('System goes first.') }}{% endif %}
  {{- '<|im_start|>' ~ m.role ~ '\n' ~ m.content }}
  {%- for call in m.tool_calls %}
    {{- '<think>\n\n</think>' }}
    {%- for key, value in call.function.arguments | items %}{{ key }}={{ value }}{% endfor %}
  {%- endfor %}
  {{- '<|im_end|>' }}
{%- endfor %}
{{- '<|im_start|>assistant\n<think>\n' }}
{%- if enable_thinking is false %}{{ '\n</think>\n\n' }}{% endif %}"""
TOOLS = [{"type": "function", "function": {"name": "add", "description": "<é>"}}]


def say(role, content="Hi", **fields):
    return {"role": role, "content": content, **fields}


def render(source, messages=None, tokenizer=TOKENIZER, **options):
    template = ChatTemplate({"tokenizer.chat_template": source}, tokenizer)
    return template.render([say("user")] if messages is None else messages, **options)


def text(*args, **options):
    return TOKENIZER.decode(render(*args, **options).tokens)


def test_messages_are_brought_into_one_shape_and_left_unchanged():
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    messages = [
        say("developer", "Be brief"),
        say("user", [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], tool_calls=None),
        say("assistant", None, tool_calls=[call]),
    ]
    before = copy.deepcopy(messages)
    assert text(THINKER, messages).startswith(
        "<|im_start|>system\nBe brief<|im_end|><|im_start|>user\nab<|im_end|>"
        "<|im_start|>assistant\n<think>\n\n</think>a=1<|im_end|>"
    )
    assert messages == before


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ([], "non-empty list"),
        ("Hi", "non-empty list"),
        (["Hi"], "must be a mapping"),
        ([say("wizard")], "wizard"),
        ([say(["user"])], "role"),
        ([{"role": "user"}], "no content"),
        ([say("user", 7)], "not int"),
        ([say("user", [{"type": "image_url", "image_url": {}}])], "image_url"),
        ([say("user", [{"type": "text"}])], "Each part"),
        ([say("user", "\ud800")], "surrogate"),
        ([say("assistant", tool_calls=3)], "must be a list"),
        ([say("assistant", tool_calls=[{}])], "with a name"),
        ([say("assistant", tool_calls=[{"function": {"name": "f", "arguments": "{"}}])], "not valid JSON"),
        ([say("assistant", tool_calls=[{"function": {"name": "f", "arguments": "[]"}}])], "JSON object"),
        ([say("user"), say("system")], "System goes first"),
    ],
)
def test_bad_messages_are_refused_with_the_reason(messages, reason):
    with pytest.raises(RequestError, match=reason):
        render(THINKER, messages)


@pytest.mark.parametrize(
    "options",
    [
        {"thinking": "yes"},
        {"chat_template_kwargs": [1]},
        {"chat_template_kwargs": {"messages": []}},
        {"tools": "add"},
        {"tools": [{"type": "search"}]},
        {"tools": [{"name": "f", "parameters": {"properties": []}}]},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(RequestError):
        render(THINKER, **options)


@pytest.mark.parametrize(("source", "reason"), [(None, "no chat"), (7, "no chat"), ("{% if", "does not compile")])
def test_a_bad_template_blocks_only_chat_and_can_be_overridden(source, reason):
    metadata = {"tokenizer.chat_template": source}
    template = ChatTemplate(metadata, TOKENIZER)
    with pytest.raises(RequestError, match=reason):
        template.render([say("user")])
    assert ChatTemplate(metadata, TOKENIZER, PLAIN).render([say("user")]) == render(PLAIN)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "seconds"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(50) }}", "seconds"),
        ("{{ 'a' * 10**8 }}", "longer than"),
        ("{{ 9 ** 99999 }}", "huge number"),
        ("{% set n = namespace(s='a') %}{% for i in range(20) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "longer than"),
        ("{% for i in range(9999) %}abc{% endfor %}", "longer than"),
        ("{# nothing #}", "empty prompt"),
    ],
)
def test_templates_are_confined(source, reason, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_LENGTH", 1000)
    if reason == "seconds":
        monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.01)
    with pytest.raises(RequestError, match=reason):
        render(source)


def test_the_dialect_is_that_of_transformers():
    source = """{% for m in messages[::-1] %}
    {% generation %}
{{ loop.length }}{{ loop.nextitem.role }}{{ extra | tojson }}{% endgeneration %}
    {% break %}
{% endfor %}"""
    assert text(source, [say("system"), say("user")], chat_template_kwargs={"extra": {"z": "<é>", "a": 1}}) == (
        '2system{"z": "<é>", "a": 1}'
    )


def test_the_form_says_where_thinking_stands():
    assert render(THINKER).form == render(THINKER, thinking=True).form == ReplyForm(THINK, opened=True)
    assert render(THINKER, thinking=False).form == ReplyForm()
    assert render(THINKER, chat_template_kwargs={"enable_thinking": False}).form == ReplyForm()
    assert render(PLAIN).form == ReplyForm(THINK)
    assert render(PLAIN, tokenizer=Tokenizer(byte_level())).form == ReplyForm()


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_gemma_gets_one_bos_and_its_channel(start):
    tokenizer = Tokenizer(gemma4())
    source = start + "<|turn>model{% if not enable_thinking %}<|channel>thought\n<channel|>{% endif %}"
    prompt = render(source, tokenizer=tokenizer, thinking=True)
    assert tokenizer.decode(prompt.tokens) == "<bos><|turn>model"
    assert prompt.form == ReplyForm(("<|channel>thought", "<channel|>"))
    assert render(source, tokenizer=tokenizer).form == ReplyForm()


def test_tools_need_a_form_that_can_be_read():
    assert render(THINKER, tools=TOOLS).form == ReplyForm(THINK, True, QWEN_XML, tuple(TOOLS))
    assert render('<tool_call>{"name": N}', tools=TOOLS).form.tool_form is QWEN_JSON
    assert render("<|tool_call>call:", tools=TOOLS).form.tool_form is GEMMA
    assert render(PLAIN, tools=[]).form.tool_form is None
    for source in (PLAIN, "<tool_call>name<arg_key>"):
        with pytest.raises(RequestError, match="without tools"):
            render(source, tools=TOOLS)


def marked(prompt):
    return [TOKENIZER.decode(prompt.tokens[:mark]) for mark in prompt.marks]


@pytest.mark.parametrize("question", ["Why?", "How?"])
@pytest.mark.parametrize("thinking", [True, False])
def test_marks_are_where_later_prompts_diverge(question, thinking):
    preamble = "<|im_start|>system\nHi<|im_end|><|im_start|>user\n"
    prompt = render(THINKER, [say("system"), say("user", question)], thinking=thinking)
    assert marked(prompt) == [preamble, f"{preamble}{question}<|im_end|><|im_start|>assistant\n"]


def test_marks_with_tools_cover_the_turn_after_a_call():
    preamble, turn, call = marked(render(THINKER, tools=TOOLS))
    assert preamble.endswith('"<é>"}}]<|im_start|>user\n')
    assert turn.endswith("assistant\n")
    assert call == turn + "<think>"  # the next prompt goes on with one token for two newlines


def test_a_refused_probe_only_costs_its_mark():
    assert len(render(PLAIN).marks) == 1
    assert render("{{ raise_exception('One only.') if messages[1] }}" + PLAIN).marks == ()
