"""Small templates with the faults of published ones. test_published_templates.py has those themselves."""

import pytest

from dotspec.chat.messages import clean_messages
from tests.chat.histories import TOOLS, check_whole_and_unforged, reread_by_turn, template_of


def template(sign="<tool_call>", before="", each="", keep="true", text="m.content", calls="m.tool_calls", ids=""):
    return (
        f"{{# {sign} #}}{before}{{% if tools %}}{{{{ tools | tojson }}}}{{% endif %}}"
        f"{{% for m in messages if {keep} %}}{each}<|{{{{ 'turn' }}}}|>{{{{ m.role }}}}:{{{{ {text} }}}}"
        f"{{% for c in {calls} %}}{sign}{{{{ c.function.name }}}}{ids}{{{{ '' + c.function.arguments }}}}{{% endfor %}}"
        "<|stop|>{% endfor %}<|turn|>assistant:"
    )


def refuse(condition):
    return f"{{{{ raise_exception('No.') if {condition} }}}}"


ALTERNATING = refuse("m.role not in (['user', 'assistant'][loop.index0 % 2],)")
MISTRAL = template(
    "[TOOL_CALLS]",
    before="{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    + ALTERNATING
    + refuse("not m.content")
    + "{% endfor %}",
    each=refuse("m.role == 'tool' and m.tool_call_id | length != 9")
    + "{{ messages[0].content if loop.last and m.role == 'user' and messages[0].role == 'system' }}",
    keep="m.role != 'system'",
    text="'' if m.tool_calls else m.content",
)
KIMI = template(
    "<|tool_calls_section_begin|>",
    before="{% set seen = namespace(ids=[]) %}",
    text="m.content ~ (seen.ids.pop(0) if m.role == 'tool' else '')",
    ids="{% set _ = seen.ids.append(c.id) %} {{ c.id }} ",
)
FAULTY = {
    "none": template(),
    "no calls": template(calls="[]"),
    "no calls, results or form": template("", keep="m.role != 'tool'", calls="[]"),
    "calls only with tools": template(calls="(m.tool_calls if tools else [])"),
    "first call only": template(calls="(m.tool_calls or [])[:1]"),
    "no system, alternating": template("", each=ALTERNATING, calls="[]"),
    "no system beside tools": template(keep="m.role != 'system' or not tools"),
    "tools only before a question": template(before="{% set tools = tools if messages[-1].role == 'user' %}"),
    "no last assistant": template(text="'' if loop.last and m.role == 'assistant' else m.content"),
    "descriptions": template(before="{% for t in tools %}{{ '' + t.function.description }}{% endfor %}"),
    "results only after calls": template(each=refuse("m.role == 'tool' and not loop.previtem.tool_calls")),
    "a user is needed": template(before=refuse("'user' not in messages | map(attribute='role')")),
    "thoughts are needed": template(each=refuse("m.role == 'assistant' and m.reasoning_content is undefined")),
    "long histories": template(each=refuse("loop.index > 6 and m.role == 'tool'")),
    "mistral": MISTRAL,
    "kimi": KIMI,
}


@pytest.mark.parametrize("fault", FAULTY)
def test_the_model_reads_the_whole_conversation_and_nothing_more(fault):
    check_whole_and_unforged(FAULTY[fault], range(3, 7))


@pytest.mark.parametrize("fault", [fault for fault in FAULTY if fault != "long histories"])
def test_a_growing_history_keeps_its_prompt_as_a_prefix(fault):
    assert reread_by_turn(FAULTY[fault]) == [0] * 4


def call(call_id, name="tide"):
    return {"id": call_id, "function": {"name": name, "arguments": "{}"}}


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def turns(source, messages, **keywords):
    chat, tokenizer = template_of(source)
    return tokenizer.decode(chat.render(messages, **keywords).tokens).replace("<|stop|>", "").split("<|turn|>")[1:-1]


ASK = {"role": "user", "content": "Ask"}
LOOP = [
    ASK,
    {"role": "assistant", "content": "Look", "tool_calls": [call("a"), call("b", "clock")]},
    result("b", "noon"),
    result("a", "low"),
    ASK,
]


def test_results_follow_the_order_of_their_calls_and_nothing_else_is_changed():
    calls = "assistant:Look<tool_call>tide{}<tool_call>clock{}"
    assert turns(template(), [*LOOP, ASK]) == ["user:Ask", calls, "tool:low", "tool:noon", "user:Ask", "user:Ask"]


def test_each_family_gets_past_calls_as_it_demands():
    calls = "assistant:Look[TOOL_CALLS]tide{}[TOOL_CALLS]clock{}"
    assert turns(MISTRAL, [*LOOP, ASK]) == ["user:Ask", calls, "tool:low", "tool:noon", "assistant:", "user:Ask\n\nAsk"]
    assert turns(KIMI, LOOP)[2:4] == ["tool:lowfunctions.tide:0", "tool:noonfunctions.clock:1"]
    singly = ["assistant:Look<tool_call>tide{}", "tool:low", "assistant:<tool_call>clock{}", "tool:noon"]
    assert turns(FAULTY["first call only"], LOOP)[1:5] == singly
    lfm = template("<|tool_call_start|>", calls="[]")
    assert turns(lfm, LOOP)[1] == "assistant:Look<|tool_call_start|>[tide(), clock()]<|tool_call_end|>"


def test_a_result_never_passes_for_a_users_words():
    source = template(calls="[]").replace("m.role", "m.role.replace('tool', 'user')")
    assert turns(source, LOOP[:3])[2] == "user:<tool_response>\nnoon\n</tool_response>"


def test_a_schema_that_the_template_cannot_show_is_listed_in_the_system_message():
    source = template(before=refuse("'clock' in tools | string"))
    assert '"name": "clock"' in turns(source, [ASK], tools=TOOLS)[0].removeprefix("user:")


def test_arguments_that_are_no_valid_json_are_still_shown():
    said = {"role": "assistant", "tool_calls": [{"function": {"name": "tide", "arguments": '{"a": NaN}'}}]}
    assert '{"a": NaN}' in turns(FAULTY["no calls"], [ASK, said])[1]


def test_a_word_switches_thinking_where_the_template_has_no_variable():
    source = "{{ messages[-1].content }}<think>{{ '</think>' if '/no_think' in messages[0].content }}"
    chat, _ = template_of(source)
    assert [chat.render([ASK], thinking=on).form.closed for on in (None, True, False)] == [False, False, True]


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 999}}
NOTE = "[image omitted: this model reads only text]"


@pytest.mark.parametrize(
    ("messages", "text"),
    [
        ([result("a", [{"type": "text", "text": "a.png"}, IMAGE])], f"a.png\n{NOTE}"),
        ([result("a", "See below"), {"role": "user", "content": [IMAGE]}], NOTE),
        ([result("a", [{"type": "document", "source": {"type": "text", "data": "Plain"}}])], "Plain"),
        ([result("a", [{"type": "resource", "blob": "A" * 999}])], '{"type": "resource", "blob": "..."}'),
        ([result("a", {"depth": 1.5})], '{"depth": 1.5}'),
        ([result("a", [{"type": "file", "name": "a.txt"}])], '{"type": "file", "name": "a.txt"}'),
        ([result("a", [1, 2])], "[1, 2]"),
        ([result("a", 0)], "0"),
        ([{"role": "tool"}], ""),
        ([{"role": "function", "name": "tide", "content": "half \ud83d"}], "half \ufffd"),
        ([{"role": "assistant", "content": [{"type": "redacted_thinking"}, {"type": "text", "text": "Yes"}]}], "Yes"),
    ],
)
def test_whatever_a_loop_leaves_becomes_text(messages, text):
    assert clean_messages(messages)[-1]["content"] == text


def test_odd_past_calls_are_taken():
    calls = [
        {"type": "custom", "custom": {"name": "patch", "input": "+x"}},
        {"function": {"name": "", "arguments": None}},
    ]
    old_style = {"role": "assistant", "function_call": {"name": "tide", "arguments": '{"a": "\\ud83d"}'}}
    cleaned = clean_messages([{"role": "assistant", "tool_calls": calls}, old_style])
    assert [tuple(each["function"].values()) for message in cleaned for each in message["tool_calls"]] == [
        ("patch", {"input": "+x"}),
        ("unknown", {}),
        ("tide", {"a": "\ufffd"}),
    ]
