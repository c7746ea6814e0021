"""The forms in which models write tool calls, as data.

A form is spelled as its template writes it. From that one spelling calls are read (call_reader.py), held to their
schemas (constraints/tool_grammar.py), and written into a history whose template would drop them (`ToolForm.write`).

    $name, $arguments    of the call
    $key, $value         of one argument, in a form that has its own syntax for them
    $id, $string         a label that means nothing here, and whether the value is a string
    (?...)               a part that models may write, and dotspec does not

Whitespace may vary, except around a value.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import takewhile
from string import Template
from typing import Any

from dotspec.chat.values import GEMMA_QUOTE, as_json


@dataclass(frozen=True)
class ToolForm:
    name: str
    signs: tuple[str, ...]  # regexes that a template's source matches if it teaches this form
    call: str
    start: str = ""  # before a reply's first call
    between: str = "\n"
    end: str = ""
    pair: str = ""  # one argument. Without it, the arguments are a JSON object.
    brackets: str = ""  # around pairs that commas separate. Without them, pairs are tags around unquoted values.
    quote: str = ""  # around a string that has no escapes
    verbatim: tuple[str, str] | None = None  # may enclose a value between tags
    prefix: str = r"functions\."  # a regex for what models put before a tool's name
    call_id: str = ""  # the ids of past calls, if the model reads more into them than identity
    preamble: str = "$text"  # what the assistant says before its calls
    family: str = ""  # a model that was taught one form of a family may write another

    @cached_property
    def is_object(self) -> bool:
        """A call is a JSON object with its name and arguments, which may come in any order."""
        return '"$name",' in self.call

    @cached_property
    def has_tags(self) -> bool:
        """The arguments are unquoted values between tags, so only the call's closer shows that they are complete."""
        return bool(self.pair) and not self.brackets

    @cached_property
    def openers(self) -> tuple[str, ...]:
        """Where in a text a call may begin."""
        tags = [tag for pattern in (self.start, self.call) for tag in takewhile(is_tag, pieces(pattern))]
        return tuple(dict.fromkeys([*tags, pieces(written(self.start + self.call))[0]]))

    @cached_property
    def relatives(self) -> tuple["ToolForm", ...]:
        return tuple(form for form in FORMS if form is not self and self.family and form.family == self.family)

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """Functions' names and arguments, as the model would have written them."""
        call = Template(written(self.call))
        texts = [
            call.substitute(name=function["name"], arguments=self._arguments(function["arguments"]), id=index)
            for index, function in enumerate(calls)
        ]
        return written(self.start) + self.between.join(texts) + written(self.end)

    def _arguments(self, arguments: Mapping[str, Any]) -> str:
        if not self.pair:
            return as_json(arguments)
        pairs = [
            Template(self.pair).substitute(key=key, value=self._value(value), string=as_json(isinstance(value, str)))
            for key, value in arguments.items()
        ]
        return ", ".join(pairs).join(self.brackets) if self.brackets else "".join(pairs)

    def _value(self, value: Any) -> str:
        if isinstance(value, str) and (self.quote or self.has_tags):
            return self.quote + value + self.quote
        return as_json(value)


def written(pattern: str) -> str:
    """A pattern without its optional parts."""
    return re.sub(r"\(\?(?:[^()]|\([^()]*\))*\)", "", pattern)


@cache
def pieces(pattern: str) -> tuple[str, ...]:
    """The slots, tags, brackets and words of a pattern. Whitespace may come between any two."""
    return tuple(re.findall(r"\$[a-z]+|\[[A-Z_]+\]|<[^\s<>$]*>?|[{}\[\]]|[^\s<${}\[\]()?]+", pattern))


def is_tag(piece: str) -> bool:
    return piece[0] in "<[" and len(piece) > 1


def find_tool_form(template: str) -> ToolForm | None:
    """The first form whose every sign is in a template's source."""
    return next((form for form in FORMS if form.signs and all(re.search(sign, template) for sign in form.signs)), None)


def _listed(name: str, signs: tuple[str, ...], start: str, end: str = "", **more: Any) -> ToolForm:
    """Calls as a JSON list."""
    return ToolForm(name, signs, more.pop("call", _OBJECT), start + "[", ", ", "]" + end, **more)


_OBJECT = '{"name": "$name", "arguments": $arguments}'
_WITH_ID = '{"name": "$name", "arguments": $arguments(?, "id": "$id")}'

_NO_INVOKE = r"(?s)\A(?!.*<invoke)"  # MiniMax-M3 has a form of its own inside the same tag

QWEN_JSON = ToolForm("qwen-json", ("<tool_call>", _NO_INVOKE), f"<tool_call>\n{_OBJECT}\n</tool_call>", family="qwen")
QWEN_XML = ToolForm(
    "qwen-xml",
    ("<tool_call>", "<function="),
    "<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>",
    pair="<parameter=$key>\n$value\n</parameter>\n",
    family="qwen",
)
GLM = ToolForm(
    "glm",
    ("<tool_call>", "<arg_key>"),
    "<tool_call>$name\n$arguments</tool_call>",
    pair="<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n",
)
GEMMA = ToolForm(
    "gemma",
    (r"<\|tool_call>",),
    "<|tool_call>call:$name$arguments<tool_call|>",
    between="",
    pair="$key:$value",
    brackets="{}",
    quote=GEMMA_QUOTE,
    prefix=r"functions\.|([\w-]+:)+",
)
LLAMA = ToolForm(
    "llama",
    ("ipython", '"parameters": '),
    '{(?"type": "function", )"name": "$name", "parameters": $arguments}',
    start="(?<|python_tag|>)",
    end="(?;)",
)
MISTRAL = ToolForm(
    "mistral",
    (r"\[TOOL_CALLS\]", r"\[ARGS\]"),
    "[TOOL_CALLS]$name(?[CALL_ID]$id)[ARGS]$arguments",
    between="",
    family="mistral",
)
MISTRAL_LIST = _listed("mistral-list", (r"\[TOOL_CALLS\]",), "[TOOL_CALLS] ", call=_WITH_ID, family="mistral")
DEEPSEEK = ToolForm(
    "deepseek",
    ("<｜tool▁sep｜>",),
    "<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>",
    start="<｜tool▁calls▁begin｜>",
    between="",
    end="<｜tool▁calls▁end｜>",
    family="deepseek",
)
DEEPSEEK_FENCED = replace(
    DEEPSEEK,
    name="deepseek-fenced",
    signs=("<｜tool▁sep｜>", "```json"),
    call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n$arguments\n```<｜tool▁call▁end｜>",
    between="\n",
)
DSML = ToolForm(
    "dsml",
    ("｜DSML｜", "function_calls>"),
    '<｜DSML｜invoke name="$name">\n$arguments</｜DSML｜invoke>',
    start="<｜DSML｜function_calls>\n",
    end="\n</｜DSML｜function_calls>",
    pair='<｜DSML｜parameter name="$key" string="$string">$value</｜DSML｜parameter>\n',
)
KIMI = ToolForm(
    "kimi",
    (r"<\|tool_calls_section_begin\|>",),
    "<|tool_call_begin|>functions.$name:$id<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
    start="<|tool_calls_section_begin|>",
    between="",
    end="<|tool_calls_section_end|>",
    call_id="functions.$name:$id",
)
MINICPM = ToolForm(
    "minicpm",
    ("<function name=", "<param name="),
    '<function name="$name">$arguments</function>',
    pair='<param name="$key">$value</param>',
    verbatim=("<![CDATA[", "]]>"),
)
LFM = ToolForm(
    "lfm",
    (r"<\|tool_call_start\|>|List of tools: ",),
    "$name$arguments",
    start="<|tool_call_start|>[",
    between=", ",
    end="]<|tool_call_end|>",
    pair="$key=$value",
    brackets="()",
)
HARMONY = ToolForm(
    "harmony",
    (r"<\|start\|>assistant", r"<\|channel\|>"),
    " to=functions.$name(?<|channel|>$id(? json))(? <|constrain|> json)<|message|>$arguments",
    start="(?<|channel|>commentary)",
    between="",
    preamble="<|channel|>commentary<|message|>$text<|end|><|start|>assistant",
)

FORMS = (
    HARMONY,
    GEMMA,
    KIMI,
    ToolForm(
        "horizon",
        (r"<ifm\|tool_call>",),
        "<ifm|tool_call>$name\n$arguments</ifm|tool_call>",
        start="<ifm|tool_calls>\n",
        end="\n</ifm|tool_calls>",
        pair="<ifm|arg_key>$key</ifm|arg_key>\n<ifm|arg_value>$value</ifm|arg_value>\n",
    ),
    MINICPM,
    DSML,
    ToolForm(
        "seed",
        ("<seed:tool_call>",),
        "<seed:tool_call>\n<function=$name>\n$arguments</function>\n</seed:tool_call>",
        pair="<parameter=$key>$value</parameter>\n",
    ),
    ToolForm(
        "solar",
        (r"<\|tool_call:begin\|>",),
        "<|tool_call:begin|>$id<|tool_call:name|>$name<|tool_call:args|>$arguments<|tool_call:end|>",
        start="<|tool_calls|>",
        between="",
    ),
    GLM,
    _listed("apriel", (r"<tool_calls>\[",), "<tool_calls>", "</tool_calls>", call=_WITH_ID),
    QWEN_XML,
    QWEN_JSON,
    _listed("qwen-list", (), "<tool_call>\n", "\n</tool_call>", family="qwen"),
    ToolForm("qwen-fenced", (), f"<tool_call>\n```json\n{_OBJECT}\n```\n</tool_call>", family="qwen"),
    _listed("phi", (r"<\|/tool_call\|>",), "<|tool_call|>", "<|/tool_call|>", family="qwen"),
    _listed("granite", (r"<\|tool_call\|>",), "<|tool_call|>"),
    _listed("nemotron", ("<TOOLCALL>",), "<TOOLCALL>", "</TOOLCALL>"),
    _listed("firefunction", (r"functools\[",), " functools"),
    ToolForm("gigachat", (r"<\|function_call\|>",), "<|function_call|>" + _OBJECT, between=""),
    ToolForm("functionary", ("<function=",), "<function=$name>$arguments</function>", between=""),
    MISTRAL,
    MISTRAL_LIST,
    DEEPSEEK_FENCED,
    DEEPSEEK,
    LLAMA,
    LFM,
)
