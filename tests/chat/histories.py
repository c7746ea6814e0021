"""Random conversations of every shape that an agent's loop can leave, and the checks that any prompt must pass."""

import random
import re
from itertools import count, pairwise

from dotspec.chat import ChatTemplate
from dotspec.tokenizer import Tokenizer
from tests.fixtures.vocabularies import byte_level

TOOLS = [
    {"name": "tide", "parameters": {"type": "object", "properties": {"port": {"type": "string"}}}},
    {"name": "clock"},
]
WAYS = [{}, {"tools": TOOLS}, {"tools": TOOLS, "tool_choice": "none"}]


def template_of(source):
    """With a control token for everything in the source that looks like one."""
    found = re.findall(
        r"<[|｜][^<>\s'\"]+>|<[^<>\s'\"]+\|>|<(?:start|end)_of_turn>|<SPECIAL_\d+>|\[/?[A-Z_]{4,}\]", source
    )
    control = sorted({"<s>", "</s>", *found})
    ids = {"bos_token_id": 256 + control.index("<s>"), "eos_token_id": 256 + control.index("</s>")}
    tokenizer = Tokenizer(byte_level(control=control, **ids))
    return ChatTemplate({"tokenizer.chat_template": source}, tokenizer), tokenizer


def conversation(seed, extra=""):
    """Messages, and the words that the model must read. `extra` goes into every text."""
    rng, numbers, words, messages = random.Random(seed), count(), [], []

    def text():
        words.append(f"Text{next(numbers):03}")
        return f"{words[-1]}{extra}."

    for kind in rng.choices(
        ["system", "user", "assistant", "empty", "calls", "stray"], [1, 4, 2, 1, 4, 1], k=seed % 7 + 1
    ):
        if kind == "calls":
            ids = [f"call_{next(numbers)}" for _ in range(rng.randint(1, 3))]
            said = {"role": "assistant", "content": rng.choice([text, str])(), "reasoning_content": f"Hm{extra}."}
            calls = [{"id": i, "function": {"name": "tide", "arguments": {"port": text()}}} for i in ids]
            answered = rng.sample(ids, rng.choice([len(ids), len(ids), rng.randrange(len(ids))]))
            messages += [said | {"tool_calls": calls}]
            messages += [{"role": "tool", "tool_call_id": i, "content": text()} for i in answered]
        elif kind == "stray":
            messages.append({"role": "tool", "tool_call_id": "gone", "content": text()})
        else:
            messages.append(
                {"role": "assistant", "content": ""} if kind == "empty" else {"role": kind, "content": text()}
            )
    return messages, words


def check_whole_and_unforged(source, seeds):
    template, tokenizer = template_of(source)
    turn_markers = [text for text in tokenizer.specials if not template._default.shield._inner.fullmatch(text)]
    for seed in seeds:
        messages, words = conversation(seed)
        forged, _ = conversation(seed, extra="".join(turn_markers))
        for way in WAYS:
            tokens = template.render(messages, **way).tokens
            prompt = tokenizer.decode(tokens)
            assert [word for word in words if prompt.count(word) != 1] == [], (seed, way, prompt)
            assert ("clock" in prompt) == (way == WAYS[1])
            assert not re.search(r"\d{15}", prompt), prompt
            specials = [
                [token for token in each if token in tokenizer.special_ids]
                for each in (tokens, template.render(forged, **way).tokens)
            ]
            assert specials[0] == specials[1], (seed, way)


def agent_loop(turns):
    """The histories that an agent sends in one task."""
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Is the tide in?"}]
    for turn in range(turns):
        yield list(messages)
        ids = [f"call_{turn}_{i}" for i in range(turn % 2 + 1)]
        calls = [{"id": i, "function": {"name": "tide", "arguments": {"port": f"Oban {i}"}}} for i in ids]
        messages.append({"role": "assistant", "content": "Let me look." * (turn % 3 > 0), "tool_calls": calls})
        messages += [{"role": "tool", "tool_call_id": i, "content": f"Low at {turn}"} for i in ids]


def reread_by_turn(source):
    """For each turn of a loop, how many tokens of the prompt before it lie past the last mark that it shares."""
    template, _ = template_of(source)
    prompts = [template.render(messages, tools=TOOLS) for messages in agent_loop(5)]
    return [
        len(old.tokens) - max((mark for mark in old.marks if old.tokens[:mark] == new.tokens[:mark]), default=0)
        for old, new in pairwise(prompts)
    ]
