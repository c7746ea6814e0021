"""Tool calls, in the forms that templates teach a model to write.

    Qwen2/3    <tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>
    Qwen3.5    <tool_call><function=add><parameter=a>1</parameter></function></tool_call>
    GLM        <tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>
    Gemma 4    <|tool_call>call:add{a:1,unit:<|"|>cm<|"|>}<tool_call|>
    Llama 3    {"name": "add", "parameters": {"a": 1}}
    Mistral    [TOOL_CALLS]add[ARGS]{"a": 1}, or [TOOL_CALLS][{"name": "add", "arguments": {"a": 1}}]
    DeepSeek   <calls begin><call begin>add<sep>{"a": 1}<call end><calls end>; V3 and R1 put the JSON in a fence

The readers forgive a slip that leaves no doubt about the call. Each takes a JSON object in place of the arguments.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from dotspec.chat.calls import Calls, ToolForm
from dotspec.chat.scanner import BLANK, Reading, Scanner, Write, read_whole
from dotspec.chat.schemas import argument_types, typed
from dotspec.chat.values import QUOTES, dump, escaping, read_items, read_string, read_value

CALLS_BEGIN, CALLS_END, CALL_BEGIN, CALL_END, SEPARATOR = (
    f"<｜tool▁{name}｜>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
)
_KEYS = [f"{q}{key}{q}" for key in ("name", "arguments", "parameters", "function", "type", "id") for q in "\"'"]
_END_OF_CALL = ("</tool_call>", "<tool_call>")


def _read_name(scanner: Scanner) -> Reading[str]:
    yield from scanner.run(BLANK)
    return (yield from scanner.run(r"[^\n<>\[{]")).strip(" \t\r\"'")


def _read_arguments(scanner: Scanner, calls: Calls) -> Reading[None]:
    """A JSON object, or a string that holds one."""
    start = yield from scanner.expect("{", '"', "null")
    if start == "{":
        yield from read_items(scanner, calls.write, start)
    elif start == '"' and (text := (yield from read_string(scanner, start))):
        read_whole(text, lambda inner: _read_arguments(inner, calls))
    else:
        calls.write("{}")


def _read_members(scanner: Scanner, calls: Calls, wrapped: bool = False) -> Reading[bool]:
    """A call as JSON, after its opening brace and up to its closing one. True if it had arguments."""
    found = False
    while True:
        key = (yield from scanner.expect(*_KEYS))[1:-1]
        yield from scanner.expect(":")
        if key in ("arguments", "parameters") and not found:
            yield from _read_arguments(scanner, calls)
            found = True
        elif key == "function" and not (wrapped or found) and (yield from scanner.accept("{")):
            found = yield from _read_members(scanner, calls, wrapped=True)
            yield from scanner.expect("}")
        elif key in ("name", "function"):
            calls.begin((yield from read_string(scanner, (yield from scanner.expect(*QUOTES)))))
        else:
            yield from read_value(scanner, len, closer="}")
        if not (yield from scanner.accept(",")):
            return found


def _read_list(scanner: Scanner, calls: Calls) -> Reading[None]:
    """Calls as JSON, after the opening bracket."""
    while True:
        yield from scanner.expect("{")
        if not (yield from _read_members(scanner, calls)):
            calls.write("{}")
        yield from scanner.expect("}")
        calls.end()
        if not (yield from scanner.accept(",")):
            yield from scanner.accept("]")
            return


def _close(scanner: Scanner, calls: Calls, closer: str, *openers: str) -> Reading[None]:
    """A model may leave the closer out before its next call, or at the end of its reply."""
    if not (yield from scanner.accept(closer)) and not (yield from scanner.ahead(openers)):
        raise ValueError("the call was left open")
    calls.end()


def _read_unquoted(
    scanner: Scanner,
    calls: Calls,
    opener: str,
    key_closer: str,
    read_text: Callable[[Write], Reading[None]],
) -> Reading[None]:
    """Arguments between tags, where a string is written as it is and anything else as JSON."""
    if (yield from scanner.accept("{")):
        return (yield from read_items(scanner, calls.write, "{"))
    separator = ""
    calls.write("{")
    while (yield from scanner.accept(opener)):
        key = (yield from scanner.run(r"[^<>\n]")).strip(" \"'")
        yield from scanner.expect(key_closer)
        calls.write(f"{separator}{dump(key)}: ")
        separator, types = ", ", argument_types(calls.parameters, key)
        if types == {str}:
            calls.write('"')
            yield from read_text(escaping(calls.write))
            calls.write('"')
        else:
            parts: list[str] = []
            yield from read_text(parts.append)
            calls.write(typed("".join(parts), types))
    calls.write("}")


def _read_parameter(scanner: Scanner, calls: Calls, write: Write) -> Reading[None]:
    """A tag ends the value only if the rest of a call follows it, so a value may hold any of them."""
    yield from scanner.take("\n")
    markers = ("\n</parameter>", "</parameter>", "\n</function>", "\n<parameter=")
    while marker := (yield from scanner.until(markers, write)):
        if marker.endswith("</parameter>"):
            for follower in ([("<parameter=", "</tool_call>")], [("</function>",), (*_END_OF_CALL, "<function=")]):
                if (yield from scanner.ahead(*follower)):
                    return
        else:  # </parameter> may have been left out
            keys = tuple(f"{key}>" for key in calls.parameters.get("properties", ()))
            if (yield from scanner.ahead(keys if marker == "\n<parameter=" else _END_OF_CALL)):
                return scanner.unread(marker)
        write(marker)
    raise ValueError("a parameter was left open")


def _read_qwen(scanner: Scanner, calls: Calls) -> Reading[None]:
    """Models of either generation sometimes write the other's form."""
    yield from scanner.take("<tool_call>")
    fenced = yield from scanner.accept("```json")
    start = yield from scanner.expect("<function=", "{", "[")
    if start == "[":
        yield from _read_list(scanner, calls)
        yield from scanner.accept("</tool_call>")
        return
    if start == "{":
        if not (yield from _read_members(scanner, calls)):
            calls.write("{}")
        yield from scanner.run(r"[\s}`]" if fenced else r"[\s}]")  # a brace too many or too few
    else:
        calls.begin((yield from _read_name(scanner)))
        yield from scanner.expect(">")
        yield from _read_unquoted(scanner, calls, "<parameter=", ">", partial(_read_parameter, scanner, calls))
        if not (yield from scanner.accept("</function>")):
            yield from scanner.expect("</tool_call>")
            return calls.end()
    yield from _close(scanner, calls, *_END_OF_CALL, "<function=")


def _read_glm(scanner: Scanner, calls: Calls) -> Reading[None]:
    def read_text(write: Write) -> Reading[None]:
        yield from scanner.expect("<arg_value>")
        while marker := (yield from scanner.until(("</arg_value>",), write)):
            if (yield from scanner.ahead(("<arg_key>", *_END_OF_CALL))):
                return
            write(marker)
        raise ValueError("a value was left open")

    yield from scanner.expect("<tool_call>")
    calls.begin((yield from _read_name(scanner)))
    yield from _read_unquoted(scanner, calls, "<arg_key>", "</arg_key>", read_text)
    yield from _close(scanner, calls, *_END_OF_CALL)


def _read_gemma(scanner: Scanner, calls: Calls) -> Reading[None]:
    yield from scanner.expect("<|tool_call>")
    yield from scanner.accept("call:")
    calls.begin((yield from _read_name(scanner)))
    yield from _read_arguments(scanner, calls)
    yield from _close(scanner, calls, "<tool_call|>", "<|tool_call>")


def _read_llama(scanner: Scanner, calls: Calls) -> Reading[None]:
    """Nothing need mark a call, so it takes a tool's name and its parameters to tell one from other JSON."""
    yield from scanner.take("<|python_tag|>")
    yield from scanner.expect("{")
    if not (yield from _read_members(scanner, calls)):
        raise ValueError("no parameters")
    yield from scanner.expect("}")
    calls.end()
    yield from scanner.accept(";")


def _read_mistral(scanner: Scanner, calls: Calls) -> Reading[None]:
    yield from scanner.expect("[TOOL_CALLS]")
    if (yield from scanner.accept("[")):
        return (yield from _read_list(scanner, calls))
    calls.begin((yield from _read_name(scanner)))
    if (yield from scanner.accept("[CALL_ID]")):
        yield from _read_name(scanner)
    yield from scanner.accept("[ARGS]")
    yield from _read_arguments(scanner, calls)
    calls.end()


def _read_deepseek(scanner: Scanner, calls: Calls) -> Reading[None]:
    yield from scanner.take(CALLS_BEGIN)
    yield from scanner.expect(CALL_BEGIN)
    name = yield from _read_name(scanner)
    yield from scanner.expect(SEPARATOR)
    calls.begin((yield from _read_name(scanner)).removesuffix("```json") or name)  # V3 writes "function" first
    yield from scanner.accept("```json")
    yield from _read_arguments(scanner, calls)
    yield from scanner.accept("```")
    yield from _close(scanner, calls, CALL_END, CALL_BEGIN, CALLS_END)
    yield from scanner.accept(CALLS_END)


QWEN_JSON = ToolForm("qwen-json", ("<tool_call>",), _read_qwen)
QWEN_XML = ToolForm("qwen-xml", ("<tool_call>", "<function="), _read_qwen)
GLM = ToolForm("glm", ("<tool_call>",), _read_glm)
GEMMA = ToolForm("gemma", ("<|tool_call>",), _read_gemma)
LLAMA = ToolForm("llama", ("<|python_tag|>", "{"), _read_llama)
MISTRAL = ToolForm("mistral", ("[TOOL_CALLS]",), _read_mistral)
MISTRAL_LIST = ToolForm("mistral-list", ("[TOOL_CALLS]",), _read_mistral)
DEEPSEEK = ToolForm("deepseek", (CALLS_BEGIN, CALL_BEGIN), _read_deepseek)
DEEPSEEK_FENCED = ToolForm("deepseek-fenced", (CALLS_BEGIN, CALL_BEGIN), _read_deepseek)

# The first form whose every sign is in a template's source is the one that it teaches.
_SIGNS: list[tuple[Any, ...]] = [
    (GEMMA, "<|tool_call>"),
    (GLM, "<tool_call>", "<arg_key>"),
    (None, "<tool_calls>"),
    (QWEN_XML, "<tool_call>", "<function="),
    (QWEN_JSON, "<tool_call>"),
    (MISTRAL, "[TOOL_CALLS]", "[ARGS]"),
    (MISTRAL_LIST, "[TOOL_CALLS]"),
    (DEEPSEEK_FENCED, SEPARATOR, "```json"),
    (DEEPSEEK, SEPARATOR),
    (LLAMA, "ipython", '"parameters": '),
]


def find_tool_form(template: str) -> ToolForm | None:
    return next((form for form, *signs in _SIGNS if all(sign in template for sign in signs)), None)
