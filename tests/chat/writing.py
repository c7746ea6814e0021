"""Calls as each family's template writes them, and a reader for text that is cut anywhere."""

import json
from itertools import pairwise
from types import SimpleNamespace

from dotspec.chat import Reply
from dotspec.chat import tools as forms

Q = '<|"|>'
CALLS_BEGIN, CALLS_END, CALL_BEGIN, CALL_END, SEPARATOR = (
    f"<｜tool▁{name}｜>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
)


def dump(value):
    return json.dumps(value, ensure_ascii=False)


def xml(name, arguments):
    values = {key: dump(v) if isinstance(v, list | dict) else v for key, v in arguments.items()}  # else Python's words
    inner = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{inner}</function>\n</tool_call>"


def glm(name, arguments):
    values = {key: value if isinstance(value, str) else dump(value) for key, value in arguments.items()}
    inner = "".join(f"<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n" for key, value in values.items())
    return f"<tool_call>{name}\n{inner}</tool_call>"


def gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(gemma, value)) + "]"
    return Q + value + Q if isinstance(value, str) else dump(value)


def minicpm(name, arguments):
    def spelled(value):
        if not isinstance(value, str):
            return dump(value)
        return f"<![CDATA[{value}]]>" if set(value) & set("<&\n") else value

    inner = "".join(f'<param name="{key}">{spelled(value)}</param>' for key, value in arguments.items())
    return f'<function name="{name}">{inner}</function>'


def python(name, arguments):
    values = {key: repr(value) if value in (True, False, None) else dump(value) for key, value in arguments.items()}
    return f"{name}({', '.join(f'{key}={value}' for key, value in values.items())})"


WRITERS = {  # what goes before the calls, one call, what goes between two, and what goes after
    forms.QWEN_JSON: ("", lambda n, a: f"<tool_call>\n{dump({'name': n, 'arguments': a})}\n</tool_call>", "\n", ""),
    forms.QWEN_XML: ("", xml, "\n", ""),
    forms.GLM: ("", glm, "\n", ""),
    forms.GEMMA: ("", lambda n, a: f"<|tool_call>call:{n}{gemma(a)}<tool_call|>", "", ""),
    forms.LLAMA: ("", lambda n, a: dump({"name": n, "parameters": a}), "\n", ""),
    forms.MISTRAL: ("", lambda n, a: f"[TOOL_CALLS]{n}[CALL_ID]a1b2c3d4e[ARGS]{dump(a)}", "", ""),
    forms.MISTRAL_LIST: ("[TOOL_CALLS][", lambda n, a: dump({"name": n, "arguments": a, "id": "a1b2c3d4e"}), ", ", "]"),
    forms.DEEPSEEK: (CALLS_BEGIN, lambda n, a: f"{CALL_BEGIN}{n}{SEPARATOR}{dump(a)}{CALL_END}", "", CALLS_END),
    forms.DEEPSEEK_FENCED: (
        CALLS_BEGIN,
        lambda n, a: f"{CALL_BEGIN}function{SEPARATOR}{n}\n```json\n{dump(a)}\n```{CALL_END}",
        "\n",
        CALLS_END,
    ),
    forms.KIMI: (
        "<|tool_calls_section_begin|>",
        lambda n, a: f"<|tool_call_begin|>functions.{n}:12<|tool_call_argument_begin|>{dump(a)}<|tool_call_end|>",
        "",
        "<|tool_calls_section_end|>",
    ),
    forms.MINICPM: ("", minicpm, "\n", ""),
    forms.LFM: ("<|tool_call_start|>[", python, ", ", "]<|tool_call_end|>"),
}


def write(form, *calls):
    before, one, between, after = WRITERS[form]
    return before + between.join(one(*call) for call in calls) + after


def read(text, form, cuts=None, stop=(), cut=False):
    """The reply to a text that comes in pieces, by default of one byte. Checks the stream against the result."""
    data = text.encode()
    ends = [0, *(range(1, len(data)) if cuts is None else sorted(cuts)), len(data)]
    pieces = [data[start:end] for start, end in pairwise(ends)]
    reply, taken, deltas = Reply(SimpleNamespace(piece=pieces.__getitem__), form, stop), [], []
    for token in [*range(len(pieces)), None]:
        reply.finish(cut) if token is None else reply.add(token)
        taken.append(reply.take())
        deltas += reply.take_calls()
    assert tuple(map("".join, zip(*taken, strict=True))) == (reply.text, reply.reasoning)
    streamed, pending = [], []
    for delta in deltas:
        pending.append(delta)
        assert (delta.id, delta.name) == (pending[0].id, pending[0].name)
        if delta.state == "whole":
            function = {"name": delta.name, "arguments": "".join(piece.arguments for piece in pending)}
            streamed.append({"id": delta.id, "type": "function", "function": function})
        pending = pending if delta.state == "open" else []
    assert not pending and streamed == reply.tool_calls
    reply.deltas = deltas
    return reply


def calls_in(reply):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in reply.tool_calls]
