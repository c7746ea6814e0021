"""The ways in which models mark their thinking, as data, and what else a reply's reader must know of its prompt."""

from collections.abc import Container
from dataclasses import dataclass

from dotspec.chat.calls import CallRules
from dotspec.chat.tools import HARMONY, LFM, ToolForm

GEMMA_THOUGHT = ("<|channel>thought", "<channel|>")
HARMONY_THOUGHT = ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")
HARMONY_ANSWER = "<|channel|>final<|message|>"
THINKING_MARKERS = (
    GEMMA_THOUGHT,
    ("<seed:think>", "</seed:think>"),
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
)
_ANSWER_MARKERS = (("<response>", "</response>"), ("", "[END FINAL RESPONSE]"))  # Granite 3's and Apriel's


@dataclass(frozen=True)
class ReplyForm:
    """How to read a reply. The default is raw text."""

    thinking: tuple[str, str] | None = None  # the markers that open and close it, if the model has them
    opened: bool = False  # the prompt wrote the opening marker already
    closed: bool = False  # the prompt is past the thinking, though a model may think all the same
    continued: bool = False  # the prompt wrote the first words
    budget: int | None = None  # tokens of thinking
    calls: CallRules | None = None
    verbatim: bool = False  # a grammar matched the answer, so unless it is calls, nothing is taken out of it
    trim_answer: bool = True  # drop whitespace between the thinking and the answer
    unmarked: bool = False  # the model always thinks, and may leave out the opening marker
    asked: bool = False  # the caller switched thinking on, so the reply may begin with a thought, marked or not
    answer: tuple[str, str] | None = None  # markers around an answer that follows a thought
    harmony: bool = False  # the reply is a series of messages, each with a header that says what it is


def find_reply_form(template: str, tool_form: ToolForm, special_tokens: Container[str]) -> ReplyForm:
    """What a template's source, or failing that the vocabulary, shows of the model's replies."""
    if tool_form is HARMONY:
        return ReplyForm(HARMONY_THOUGHT, harmony=True)
    for opener, closer in THINKING_MARKERS:
        if opener in template or closer in template or closer in special_tokens:
            # The first R1 templates cut past thoughts off at the closer, and open none. So do LFM's, whose models
            # write the opener themselves.
            unmarked = closer in template and opener not in template and tool_form is not LFM
            answer = next((pair for pair in _ANSWER_MARKERS if "".join(pair) in template), None)
            return ReplyForm((opener, closer), unmarked=unmarked, answer=answer)
    return ReplyForm()
