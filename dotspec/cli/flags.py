"""The flags that several commands share, each declared once.

`Loading` holds the arguments of `dotspec.load`, and `Drafting` just those that choose the drafter. `Generating` holds
the options of a request, and `Chatting` the keywords of `chat`. A command asks for a whole group by having a parameter
of its type.

A flag that is not given stays None, which leaves the engine's default.
"""

import dataclasses
import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from dotspec.cli.arguments import argument, chat_template, text_or_file
from dotspec.inputs import read_text
from dotspec.options import DRAFTERS, Options


def _flag(panel: str, text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, rich_help_panel=panel, show_default=False)


_loading = functools.partial(_flag, "Loading")
_speculation = functools.partial(_flag, "Speculation")
_sampling = functools.partial(_flag, "Sampling")
_reply = functools.partial(_flag, "Reply")

ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="A GGUF file, hf:OWNER/REPO:QUANT, ollama:NAME:TAG, or fable.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Raw = Annotated[bool, typer.Option("--raw", help="Continue the text as it is, with no chat template.")]
Recommended = Annotated[
    bool | None, _sampling("Use the model's own settings, as by default.", "--recommended/--no-recommended")
]

Threads = Annotated[int | None, _loading("By default, one for each core.")]
BackendName = Annotated[str | None, _loading("numpy is slow, and compiles nothing.", metavar="numba|numpy")]
DraftTokens = Annotated[str | None, _speculation("Drafts in a round; 0 is plain decoding.", metavar="auto|N")]
DraftVocab = Annotated[str | None, _speculation("Draft over a short list, or every token.", metavar="auto|full")]
Temperature = Annotated[float | None, _sampling("0 is greedy. By default, the model's own setting, or else 0.")]


@dataclasses.dataclass
class Drafting:
    draft: Annotated[str | None, _loading("A draft model or a head. By default, one is found.", metavar="MODEL")] = None
    no_draft: Annotated[bool, _loading("Look for no draft model, and download none.", "--no-draft")] = False
    head: Annotated[str | None, _loading("An MTP head, or a model to take it from.", metavar="MODEL")] = None
    no_head: Annotated[bool, _loading("Look for no head outside the model's file.", "--no-head")] = False

    def arguments(self) -> dict[str, Any]:
        """For `dotspec.load`, in which None turns off the search for a drafter."""
        arguments = given(**vars(self))
        for name in ("draft", "head"):
            if arguments.pop(f"no_{name}"):
                if name in arguments:
                    raise typer.BadParameter(f"Give --{name} or --no-{name}, not both.")
                arguments[name] = None
        return arguments


@dataclasses.dataclass
class Loading(Drafting):
    mtp: Annotated[bool | None, _loading("Demand an MTP head, or leave it unread.", "--mtp/--no-mtp")] = None
    threads: Threads = None
    context: Annotated[int | None, _loading("The most tokens in a sequence. By default, the trained length.")] = None
    backend: BackendName = None
    chat_template: Annotated[str | None, _loading("A Jinja template to use instead.", metavar="TEXT|FILE")] = None
    cache_bytes: Annotated[int | None, _loading("Memory for reusing earlier prompts.")] = None
    cache_dir: Annotated[str | None, _loading("Keep prompts here for later runs.", metavar="FOLDER")] = None
    disk_bytes: Annotated[int | None, _loading("The most that this folder may hold.")] = None
    sequence_bytes: Annotated[int | None, _loading("Memory for the sequences under way.")] = None

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | given(chat_template=chat_template(self.chat_template))

    def arguments_for(self, options: dict[str, Any]) -> dict[str, Any]:
        """No drafter is looked for, or downloaded, if these options would not use it."""
        is_unused = options.get("draft_tokens") == 0 or options.get("drafter") == "lookup"
        return ({"draft": None, "head": None} if is_unused else {}) | self.arguments()


@dataclasses.dataclass
class Generating:
    draft_tokens: DraftTokens = None
    drafter: Annotated[str | None, _speculation("What drafts.", metavar="|".join(("auto", *DRAFTERS)))] = None
    draft_vocab: DraftVocab = None
    prediction: Annotated[str | None, _speculation("Text that the reply will resemble.", metavar="TEXT|FILE")] = None
    catchup: Annotated[
        str | None, _speculation("Whether the newest token shares the verify pass.", metavar="fused|separate")
    ] = None
    trace: Annotated[bool, _speculation("Show each round's guesses.", "--trace")] = False
    cache_salt: Annotated[str | None, _loading("Reuse only prompts that had this salt.")] = None
    cache_reuse: Annotated[str | None, _loading("Reuse up to any token, or a block's end.", metavar="token|block")] = (
        None
    )
    temperature: Temperature = None
    top_k: Annotated[int | None, _sampling("Keep so many of the likeliest tokens.")] = None
    top_p: Annotated[float | None, _sampling("Keep the likeliest tokens, up to this much probability.")] = None
    min_p: Annotated[float | None, _sampling("Drop tokens below this share of the best one's probability.")] = None
    seed: Annotated[int | None, _sampling("By default 0, and in chat random.")] = None
    repeat_penalty: Annotated[float | None, _sampling("Scales down the logits of recent tokens.")] = None
    repeat_last_n: Annotated[int | None, _sampling("How many tokens are recent. By default, 64.")] = None
    presence_penalty: Annotated[float | None, _sampling("Subtracted from the logits of the reply's tokens.")] = None
    frequency_penalty: Annotated[float | None, _sampling("The same, once for each occurrence.")] = None
    logit_bias: Annotated[list[str] | None, _sampling("Add to a token's logit. Repeatable.", metavar="ID=BIAS")] = None
    max_tokens: Annotated[int | None, _reply("By default, 8192.")] = None
    max_prompt_tokens: Annotated[int | None, _reply("Refuse a longer prompt.")] = None
    stop: Annotated[list[str] | None, _reply("End the reply before this text. Repeatable.")] = None
    ignore_eos: Annotated[bool, _reply("Go on past end tokens.", "--ignore-eos")] = False
    logprobs: Annotated[int | None, _reply("Give log-probabilities, with so many alternatives.")] = None
    prompt_logprobs: Annotated[int | None, _reply("The same for the prompt's tokens.")] = None
    json_schema: Annotated[str | None, _reply("Hold the answer to a JSON schema.", metavar="TEXT|FILE")] = None
    regex: Annotated[str | None, _reply("Hold the answer to a regular expression.")] = None
    grammar: Annotated[str | None, _reply("Hold the answer to a GBNF or Lark grammar.", metavar="TEXT|FILE")] = None

    def options(self) -> dict[str, Any]:
        """Checked now, so that a slip does not wait for the model to load."""
        read = {
            "draft_tokens": _depth(self.draft_tokens),
            "logit_bias": self.logit_bias and dict(map(_bias, self.logit_bias)),
            "ignore_eos": self.ignore_eos or None,
            "trace": self.trace or None,
            "prediction": _prediction(self.prediction),
            "stop": self.stop and list(map(argument, self.stop)),
            "regex": self.regex and argument(self.regex),
            "json_schema": text_or_file(self.json_schema),
            "grammar": text_or_file(self.grammar),
        }
        options = given(**vars(self) | read)
        Options.parse(options, vocab_size=sys.maxsize)
        return options


@dataclasses.dataclass
class Chatting:
    system: Annotated[str | None, _reply("A system message.")] = None
    thinking: Annotated[bool | None, _reply("By default, the chat template decides.", "--thinking/--no-thinking")] = (
        None
    )
    thinking_budget: Annotated[int | None, _reply("Close the thinking after so many tokens.")] = None
    reasoning_effort: Annotated[str | None, _reply("Such as none, low or high.", metavar="LEVEL")] = None
    parse_special: Annotated[bool | None, _reply("Read control tokens in messages.", "--parse-special")] = None

    def opening(self) -> list[dict[str, Any]]:
        """The messages that a conversation starts with."""
        return [] if self.system is None else [{"role": "system", "content": argument(self.system)}]

    def keywords(self) -> dict[str, Any]:
        return given(**vars(self) | {"system": None})


def given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _prediction(value: str | None) -> str | None:
    """Unlike a schema or a grammar, a prediction may well be one word."""
    return read_text(value) if value and os.path.isfile(os.path.expanduser(value)) else value and argument(value)


def _depth(text: str | None) -> int | str | None:
    try:
        return text if text is None or text == "auto" else int(text)
    except ValueError:
        raise typer.BadParameter(f"{text!r} is neither auto nor a number.", param_hint="--draft-tokens") from None


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not ID=BIAS, such as 42=-5.", param_hint="--logit-bias") from None


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """`command` as typer needs it: each parameter that is a dataclass gives way to that class's fields."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: p.annotation for name, p in own.items() if dataclasses.is_dataclass(p.annotation)}
    flat = [parameter for name, parameter in own.items() if name not in groups]
    flat += [parameter for group in groups.values() for parameter in inspect.signature(group).parameters.values()]

    @functools.wraps(command)
    def regroup(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
        command(**values)

    regroup.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])  # type: ignore[attr-defined]
    regroup.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return regroup
