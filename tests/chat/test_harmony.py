"""gpt-oss's format, from the prompt to the reply and under constraints."""

import pytest

from dotspec.chat import ChatTemplate
from dotspec.constraints.constraint import constrain
from dotspec.options import Options
from dotspec.tokenizer import Tokenizer
from tests.chat.writing import calls_in, read
from tests.fixtures.vocabularies import byte_level

MARKERS = [f"<|{name}|>" for name in ("return", "call", "start", "end", "channel", "message", "constrain")]
TOKENIZER = Tokenizer(byte_level(["analysis", "final"], control=MARKERS, eos_token_id=256 + 11))
# Like the published one, it shows one call of a message, and refuses text beside a thought.
TEMPLATE = """\
<|start|>system<|message|>{{ reasoning_effort }}{{ tools | tojson if tools }}<|end|>
{%- for m in messages %}{% if m.tool_calls %}
  {%- if m.content and m.thinking %}{{ raise_exception('Not both.') }}{% endif %}
  {%- if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif -%}
  <|start|>assistant to=functions.{{ m.tool_calls[0].function.name }}<|channel|>commentary json<|message|>
  {{- m.tool_calls[0].function.arguments | tojson }}<|call|>
{%- else %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>
{%- endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"""
CHAT = ChatTemplate({"tokenizer.chat_template": TEMPLATE}, TOKENIZER)
ASK = [{"role": "user", "content": "Go"}]
TOOLS = [{"name": "run", "parameters": {"properties": {"n": {"type": "integer"}}, "required": ["n"]}, "strict": True}]
NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm{NEXT}"
FINAL = "<|channel|>final<|message|>"
CALLS = [
    '<|channel|>commentary to=functions.run <|constrain|>json<|message|>{"n": 1}',
    ' to=functions.run<|channel|>commentary json<|message|>{"n": 1}',
]


def prompt(messages=ASK, **keywords):
    return CHAT.render(messages, **keywords)


@pytest.mark.parametrize(
    ("written", "text", "reasoning", "calls"),
    [
        (f"{THOUGHT}{FINAL}Yes <|", "Yes <|", "Hm", 0),
        ("<|channel|>final <|constrain|>json<|message|>[1]<|return|>", "[1]", "", 0),
        (f"{THOUGHT}{THOUGHT}<|channel|>commentary to=assistant{FINAL}Yes", "Yes", "Hm\nHm", 0),
        (f"<|channel|>commentary<|message|>Well.{NEXT}{FINAL}Yes", "Well.\n\nYes", "", 0),
        *[(THOUGHT + call, "", "Hm", 1) for call in CALLS],
        ('<|channel|>analysis to=functions.run<|message|>{"n": 1}<|call|>', "", "", 1),
        (f"<|channel|>commentary<|message|>A ` first.{NEXT}{CALLS[0]}", "A ` first.", "", 1),
        (f'{FINAL}Send to=functions.run<|message|>{{"n": 1}}', 'Send to=functions.run<|message|>{"n": 1}', "", 0),
        ("<|channel|>analysis to=python<|message|>print(1)", "to=python<|message|>print(1)", "", 0),
        (' to=functions.run<|message|>{"n": 1} or', 'to=functions.run<|message|>{"n": 1} or', "", 0),
        ("No header", "No header", "", 0),
    ],
)
def test_each_message_goes_where_its_header_says(written, text, reasoning, calls):
    for cuts in None, []:
        reply = read(written, prompt(tools=TOOLS).form, cuts)
        assert (reply.text, reply.reasoning, calls_in(reply)) == (text, reasoning, [("run", {"n": 1})] * calls)


def test_a_reply_that_is_cut_off_shows_no_header_and_no_call():
    form = prompt(tools=TOOLS).form
    assert read(THOUGHT + "<|channel|>fin", form, cut=True).text == ""
    assert not read(THOUGHT + CALLS[0][:-1], form, cut=True).tool_calls


def test_a_turn_comes_back_as_it_was_written():
    call = {"function": {"name": "run", "arguments": {"n": 1}}}
    said = {"role": "assistant", "content": "Well.", "reasoning_content": "Hm", "tool_calls": [call]}
    text = TOKENIZER.decode(prompt([*ASK, said, {"role": "tool", "content": "2"}], tools=TOOLS).tokens)
    assert f"{THOUGHT}<|channel|>commentary<|message|>Well.{NEXT}{CALLS[1]}<|call|>" in text


def test_effort_has_three_levels_and_no_thinking_is_an_empty_thought():
    for effort, level in ("minimal", "low"), ("medium", "medium"), ("max", "high"), ("none", "low"):
        text = TOKENIZER.decode(prompt(reasoning_effort=effort).tokens)
        assert f"<|message|>{level}<|end|>" in text
        assert text.endswith(THOUGHT.replace("Hm", "")) == (effort == "none")


def test_an_answer_or_a_thought_is_continued():
    answer = prompt([*ASK, {"role": "assistant", "content": "It"}], continue_final_message=True)
    assert TOKENIZER.decode(answer.tokens).endswith(FINAL + "It") and read(" is", answer.form).text == " is"
    thought = prompt([*ASK, {"role": "assistant", "reasoning": "It"}], continue_final_message=True)
    reply = read(f" is{NEXT}{FINAL}Yes", thought.form)
    assert TOKENIZER.decode(thought.tokens).endswith("analysis<|message|>It")
    assert (reply.reasoning, reply.text) == (" is", "Yes")


def allowed(text, options=None, **keywords):
    """The reply, if a constraint lets the model write the text."""
    constraint = constrain(TOKENIZER, len(TOKENIZER), prompt(**keywords).form, options or Options())
    for token in TOKENIZER.encode(text + "<|return|>"):
        if (mask := constraint.allowed()) is not None and not mask[token]:
            return None
        constraint.advance(token)
    return read(text, constraint.form)


@pytest.mark.parametrize("thinking", [True, False])
def test_a_constrained_answer_is_on_the_final_channel(thinking):
    options = Options(regex="(Yes)?")
    assert allowed(THOUGHT * thinking + FINAL + "Yes", options, thinking=thinking).text == "Yes"
    assert allowed(FINAL + "Yes", options, thinking=thinking).text == "Yes"
    for wrong in "", "Yes", FINAL + "No", THOUGHT + "Yes", "<|channel|>commentary<|message|>Yes":
        assert not allowed(wrong, options, thinking=thinking)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("keywords", [{}, {"tool_choice": "required"}, {"options": Options(regex="Yes")}])
def test_calls_are_held_to_their_schemas(call, keywords):
    assert calls_in(allowed(THOUGHT + call, tools=TOOLS, **keywords)) == [("run", {"n": 1})]
    assert not allowed(THOUGHT + call.replace("1", '"a"'), tools=TOOLS, **keywords)
    assert bool(allowed(THOUGHT + FINAL + "Yes", tools=TOOLS, **keywords)) != ("tool_choice" in keywords)


def test_a_budget_ends_the_thought_and_bars_another():
    assert allowed(THOUGHT + FINAL + "Yes", thinking_budget=2).text == "Yes"
    assert not allowed(THOUGHT + FINAL + "Yes", thinking_budget=1)
    assert not allowed(THOUGHT + "<|channel|>analysis", thinking_budget=2)
