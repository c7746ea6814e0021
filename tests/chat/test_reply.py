import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dotspec.chat import Reply, ReplyForm
from dotspec.chat.calls import CallRules
from dotspec.chat.reply_form import THINKING_MARKERS
from dotspec.chat.tools import QWEN_JSON
from dotspec.errors import RequestError
from dotspec.tokenizer import Tokenizer
from tests.fixtures.vocabularies import THINK, byte_level

TOKENIZER = Tokenizer(byte_level(["abc", "\n\n", "</", ">\n"], user=THINK, padding=2))
OPTIONAL, OPENED = ReplyForm(THINK), ReplyForm(THINK, opened=True)
GEMMA = ReplyForm(("<|channel>thought", "<channel|>"))
CLOSED, UNMARKED = ReplyForm(THINK, closed=True), ReplyForm(THINK, unmarked=True)
GRANITE = ReplyForm(THINK, answer=("<response>", "</response>"))
NAMED = [
    "They open with <think>\nand close with </think>\nlater.",
    "The tag is this.\n<think>\nIt opens a thought.",
    "<think> is the tag.",
    "It ends with </think>",
    "So:\n```\n<think>\nhm\n</think>\n```",
    "<think> and </think> are the tags.",
    "They open with\n<think>\nand close with\n</think>\nand answer.",
    "It looks like this:\n<think>\nHm.\n</think>\nSee?",
    'Write "<think>", then "</think>".',
    "So.\n\n    <think>\n    Hm.\n    </think>\n\nSee?",
]
MENTIONS = ["Name </think> here.", 'The tag "</think>" ends it.', "So:\n```\n</think>\n```\nis it."]
CALL = '<tool_call>{"name": "f"}</tool_call>'
RULES = CallRules(QWEN_JSON, {"f": {}})
seeded = settings(derandomize=True, deadline=None, max_examples=300)


def in_gemmas(text):
    return text.replace(THINK[0], GEMMA.thinking[0]).replace(THINK[1], GEMMA.thinking[1])


def read(tokens, form, stop=(), cut=False):
    """The finished reply and the number of tokens that it took. Checks that the stream joins to the same."""
    reply, chunks = Reply(TOKENIZER, form, stop), []
    for token in tokens:
        stopped = reply.add(token)
        chunks.append(reply.take())
        if stopped:
            break
    count = len(chunks)
    reply.finish(cut)
    chunks.append(reply.take())
    assert tuple(map("".join, zip(*chunks, strict=True))) == (reply.text, reply.reasoning)
    return reply, count


@seeded
@given(st.lists(st.integers(0, len(TOKENIZER) - 1)))
def test_raw_text_is_the_decoded_tokens_even_with_invalid_bytes(tokens):
    reply, _ = read(tokens, ReplyForm())
    assert (reply.text, reply.reasoning, reply.tool_calls) == (TOKENIZER.decode(tokens), "", [])


@pytest.mark.parametrize("encode", [TOKENIZER.encode, TOKENIZER.encode_ordinary])
@pytest.mark.parametrize(
    ("form", "written", "text", "reasoning"),
    [
        (OPTIONAL, "\n<think>\nhm é\n</think>\n\nYes \n", "Yes \n", "hm é"),
        (OPTIONAL, " Yes <think>a</think>", " Yes <think>a</think>", ""),
        (OPTIONAL, "\n<thin", "\n<thin", ""),
        (OPTIONAL, "<think>\n\n</think>\n\nYes", "Yes", ""),
        (OPENED, "a < b\n</think>\n\nYes</think>", "Yes", "a < b"),
        (OPENED, "a</think>\n\n</think>\n\n<think>b</think>\nYes", "Yes", "a\nb"),
        (OPENED, "a</think>Yes.\n<think>\nb\n</think>\nNo.", "Yes.\n\nNo.", "a\nb"),
        (OPENED, "a</think>Use </think> or\n```\n<think>\n```", "Use </think> or\n```\n<think>\n```", "a"),
        (ReplyForm(THINK, closed=True), "<think>a</think>\n\nYes", "Yes", "a"),
        (ReplyForm(THINK, closed=True), "\n</think>\n\nYes", "Yes", ""),
        (ReplyForm(THINK, closed=True), "  Yes ", "  Yes ", ""),
        (ReplyForm(THINK, opened=True, continued=True), " on</think> Yes", "Yes", " on"),
        (ReplyForm(THINK, verbatim=True), "<think>a</think>Yes</think>", "Yes</think>", "a"),
        (GEMMA, "<|channel><|channel>thought\nhm<channel|>Yes", "Yes", "hm"),
        (GEMMA, "Yes<|channel>thought\n<channel|><channel|>", "Yes", ""),
        (GEMMA, "Yes,<|channel>thought\nhm<channel|> no<channel|>", "Yes, no", "hm"),
        (OPENED, "cut off </thi", "", "cut off </thi"),
        (ReplyForm(THINK, opened=True, trim_answer=False), "hm</think> Yes", " Yes", "hm"),
        (GEMMA, "<|channel>thought\nhm\n<channel|>Yes", "Yes", "hm"),
        *[(form, named, named, "") for form in (CLOSED, OPTIONAL) for named in NAMED],
        *[(GEMMA, in_gemmas(named), in_gemmas(named), "") for named in NAMED],
        *[(OPENED, f"{thought}\n</think>\n\nYes", "Yes", thought) for thought in MENTIONS],
        (CLOSED, "The closing tag is:\n</think>", "The closing tag is:\n</think>", ""),
        (CLOSED, "Sure.<think>Hm</think> Done.", "Sure. Done.", "Hm"),
        (OPENED, "<think>\nHm\n</think>Yes", "Yes", "Hm"),
        (ReplyForm(THINK, asked=True), "Hm, add\n</think>\n\nFour.", "Four.", "Hm, add"),
        (OPENED, "End with `</think>`.\n</think>\nYes", "Yes", "End with `</think>`."),
        (OPENED, "Use `a`</think>`a`", "`a`", "Use `a`"),
        (CLOSED, '<think>Say "a"</think>"a"', '"a"', 'Say "a"'),
        (OPTIONAL, "<think> hm </think> Yes", "Yes", "hm"),
        (UNMARKED, "Hm, add.\n</think>\n\nFour.", "Four.", "Hm, add."),
        (UNMARKED, "<think>Hm</think>Four.", "Four.", "Hm"),
        *[(UNMARKED, answer, answer, "") for answer in ("Four.", *NAMED)],
        (GRANITE, "<think>hm</think><response>a</response> b</response>", "a</response> b", "hm"),
        (GRANITE, "<response>a</response>", "<response>a</response>", ""),
        (ReplyForm(), "<think>a</think>", "<think>a</think>", ""),
    ],
)
def test_thinking_is_kept_apart_however_its_markers_are_spelled(encode, form, written, text, reasoning):
    reply, _ = read(encode(written), form)
    assert (reply.text, reply.reasoning) == (text, reasoning)


@seeded
@given(st.text("abcé", max_size=20), st.lists(st.text("abcé", min_size=1, max_size=5), max_size=6))
def test_the_earliest_stop_ends_the_reply_at_the_token_that_completes_it(written, stops):
    tokens = TOKENIZER.encode(written)
    expected = written, len(tokens)
    for count in range(len(tokens) + 1):
        so_far = TOKENIZER.decode(tokens[:count])
        if found := [so_far.index(stop) for stop in stops if stop in so_far]:
            expected = so_far[: min(found)], count
            break
    reply, count = read(tokens, ReplyForm(), stops)
    assert (reply.text, count) == expected
    assert written.startswith(reply.text + reply.stop_string) if found else reply.stop_string is None


def test_long_stops_are_held_and_released_in_one_piece():
    written, stops = "a" * 3000, ["a" * 2000 + "b", "a" * 999 + "c" * 10**6]
    assert read(TOKENIZER.encode(written + "d"), ReplyForm(), stops)[0].text == written + "d"
    assert read(TOKENIZER.encode(written + "b"), ReplyForm(), stops)[0].text == "a" * 1000


def test_too_many_stops_are_refused():
    with pytest.raises(RequestError, match="1,024"):
        Reply(TOKENIZER, stop=list(map(str, range(1025))))


def test_a_later_thought_that_is_cut_off_stays_out_of_the_answer():
    reply, _ = read(TOKENIZER.encode("Yes.\n<think>\nOr"), CLOSED, cut=True)
    assert (reply.text, reply.reasoning) == ("Yes.\n", "Or")


def test_a_reply_that_is_cut_off_is_a_thought_only_if_the_model_always_thinks():
    for form, expected in (UNMARKED, ("", "Hm, add")), (ReplyForm(THINK, asked=True), ("Hm, add", "")):
        reply, _ = read(TOKENIZER.encode("Hm, add"), form, cut=True)
        assert (reply.text, reply.reasoning) == expected


@pytest.mark.parametrize("thought", ["Let me add.\n", "Let me add.", "So 4\n", f"Hm. {CALL}"])
@pytest.mark.parametrize("markers", THINKING_MARKERS[:5])
@pytest.mark.parametrize("closed", [False, True])
def test_a_thought_that_nothing_announced_is_read_again_at_the_end(thought, markers, closed):
    form = ReplyForm(markers, closed=closed, calls=RULES)
    streamed, _ = read(TOKENIZER.encode(f"{thought}{markers[1]}\n\nFour."), form)
    assert streamed.text.endswith(f"{markers[1]}\n\nFour.")
    whole = streamed.as_whole()
    assert (whole.text, whole.reasoning, whole.tool_calls) == ("Four.", thought.strip(), [])
    only_answer, _ = read(TOKENIZER.encode(f"Four.{markers[1]}"), form)
    assert only_answer.as_whole().text == "Four."


def test_stops_spare_the_thinking():
    reply, _ = read(TOKENIZER.encode("a.b\n</think>\n\nYes. No"), OPENED, [".", "\n"])
    assert (reply.text, reply.reasoning) == ("Yes", "a.b")


def test_only_what_is_unsettled_is_held_back():
    reply, taken = Reply(TOKENIZER, stop=["END"]), []
    for token in TOKENIZER.encode("xéENx"):
        reply.add(token)
        taken.append(reply.take()[0])
    assert taken == ["x", "", "é", "", "", "ENx"]


@pytest.mark.parametrize(
    ("written", "cut", "calls", "reasoning"),
    [
        (f"Hm.\n\n{CALL}\n{CALL}\n", False, 2, "Hm."),
        (f"Say {CALL} or\n{CALL}", False, 1, f"Say {CALL} or"),
        (f"Hm.\n```\n{CALL}", False, 0, f"Hm.\n```\n{CALL}"),
        (f"Hm. {CALL}", True, 0, f"Hm. {CALL}"),
        (f"Hm. {CALL} No.", False, 0, f"Hm. {CALL} No."),
        (f"Hm. {CALL}\n</think>", False, 0, f"Hm. {CALL}"),
        (f'Hm. <tool_call>{{"name": "f</think>{CALL}', False, 1, 'Hm. <tool_call>{"name": "f'),
    ],
)
def test_a_call_in_a_thought_counts_only_if_the_model_ends_on_it(written, cut, calls, reasoning):
    reply, _ = read(TOKENIZER.encode(written), ReplyForm(THINK, opened=True, calls=RULES), cut=cut)
    assert (reply.text, len(reply.tool_calls), reply.reasoning) == ("", calls, reasoning)


def test_calls_are_read_only_when_tools_were_given_and_never_inside_a_constrained_answer():
    for form, written in (OPTIONAL, CALL), (ReplyForm(calls=RULES, verbatim=True), f"['{CALL}']"):
        reply, _ = read(TOKENIZER.encode(written), form)
        assert (reply.text, reply.tool_calls) == (written, [])


def test_one_call_ends_the_reply_if_no_more_are_wanted():
    reply, count = read(TOKENIZER.encode(CALL * 2), ReplyForm(calls=CallRules(QWEN_JSON, {"f": {}}, parallel=False)))
    assert (reply.text, len(reply.tool_calls), count) == ("", 1, len(TOKENIZER.encode(CALL)))


def test_thinking_tokens_include_the_markers():
    reply, _ = read(TOKENIZER.encode("<think>xy</think>Yes"), OPTIONAL)
    assert reply.thinking_tokens == 4
