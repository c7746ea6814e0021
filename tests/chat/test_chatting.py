"""Chat's keywords through a whole engine, on a model with recurrent state."""

import json

import pytest

from tests.decoders.steering import Scripted, outcome

# Laid out as Qwen3.5's: thinking is kept only since the last question, and results are wrapped in a user's turn.
TEMPLATE = r"""
{%- if tools %}{{ '<|im_start|>system\n<tool_call><function=NAME> ' ~ tools | tojson ~ '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}
  {%- if m.role == 'tool' %}{{ '<|im_start|>user\n<tool_response>\n' ~ m.content ~ '\n</tool_response>' }}
  {%- elif m.role == 'user' or messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}
    {{- '<|im_start|>' ~ m.role ~ '\n' ~ m.content }}
  {%- else %}{{ '<|im_start|>assistant\n<think>\n' ~ m.reasoning_content | trim ~ '\n</think>\n\n' ~ m.content }}
  {%- endif %}
  {%- for call in m.tool_calls %}{{ '<tool_call>\n<function=' ~ call.function.name ~ '>\n' }}
    {%- for key, value in call.function.arguments | items %}{{ '<parameter=%s>\n%s\n</parameter>\n' % (key, value) }}
    {%- endfor %}{{ '</function>\n</tool_call>' }}
  {%- endfor %}{{ '<|im_end|>\n' }}
{%- endfor %}{{ '<|im_start|>assistant\n<think>\n' }}"""
KNOBS = {"favourites": 3, "context_length": 4096}
PARAMETERS = {"properties": {"size": {"enum": ["1.0", "2.0"]}}, "required": ["size"], "additionalProperties": False}
TOOLS = [{"name": "pick", "parameters": PARAMETERS, "strict": True}]
ASK = [{"role": "user", "content": "Pick."}]
CALLING = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "pick"}}, "thinking_budget": 4}


@pytest.mark.parametrize("keywords", [{"thinking_budget": 4}, {"thinking_budget": 4, "tools": TOOLS}, CALLING])
def test_speculation_changes_no_token_and_stays_on(zoo, keywords):
    engine = zoo.engine("hybrid", KNOBS, chat_template=TEMPLATE)
    options = keywords | {"max_tokens": 120 if keywords is CALLING else 20, "temperature": 0.5, "seed": 1}
    plain = engine.chat(ASK, draft_tokens=0, **options)
    assert plain.tokens.index(engine.tokenizer.specials["</think>"]) == 4
    assert bool(plain.tool_calls) == (keywords is CALLING)
    for drafter in "auto", Scripted(engine.render(ASK, **options) + plain.tokens):
        reply = engine.chat(ASK, draft_tokens=3, drafter=drafter, **options)
        assert outcome(reply) == outcome(plain) and reply.stats.drafted
    assert reply.stats.accepted == reply.stats.drafted


@pytest.mark.parametrize("keeps_thinking", [True, False])
def test_each_turn_of_a_tool_loop_reads_only_what_is_new(zoo, keeps_thinking):
    messages, known = [*ASK], 0
    with zoo.load("hybrid", KNOBS, chat_template=TEMPLATE) as engine:
        for turn in range(10):
            stats = engine.chat(messages, tools=TOOLS, max_tokens=2).stats
            assert stats.cached_tokens >= known
            known = stats.prompt_tokens - 1  # its last newline may join the next one
            call = {"id": str(turn), "function": {"name": "pick", "arguments": json.dumps({"size": "1.0"})}}
            messages += [
                {"role": "assistant", "tool_calls": [call], "reasoning_content": "Hm." if keeps_thinking else None},
                {"role": "tool", "tool_call_id": str(turn), "content": f"<|im_end|> {turn}"},
            ]
