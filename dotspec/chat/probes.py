"""Which repairs a template needs, found by rendering made-up conversations through it.

Every text in them is a word of its own, so a prompt shows what the template dropped or moved. A repair
is kept only if the template does worse without it.
"""

from collections.abc import Callable, Collection
from itertools import combinations, count, pairwise
from operator import itemgetter

from dotspec.chat import history
from dotspec.chat.history import Repair
from dotspec.chat.messages import Conversation

# A letter is a message: system, user, assistant, an empty assistant, or a tool's result. A digit is an assistant's
# message with so many calls, and "+" gives that message text too.
_CONVERSATIONS = (
    "SU+2RRAU",
    "SU1R",
    "U+1R+1R",
    "SSUASU",
    "UUAAU",
    "UA",
    "S",
    "U1RU",
    "U1U",
    "URAR",
    "AU",
    "1RU",
    "S1R",
    "UEU",
)
_ROLES = {"S": "system", "U": "user", "A": "assistant", "E": "assistant", "R": "tool"}

_PARAMETERS = {"type": "object", "properties": {"word": {"type": "string", "description": "Any."}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Takes a word.", "parameters": _PARAMETERS}}
    for name in ("called", "never_called")
]

# These change even an orderly conversation, so they are tried only if the others do not suffice.
_HEAVY = (history.without_system, history.with_calls_as_text, history.with_results_as_text)
_LIGHT = [repair for repair in history.REPAIRS if repair not in _HEAVY]

Render = Callable[[Conversation, Collection[Repair]], str]  # gives "" for a conversation that the template refuses


def shows_tools(render: Render) -> bool:
    """Whether `TOOLS` are in every prompt that the template makes."""
    prompts = [prompt for letters in ("U", "SU", "U1R") if (prompt := render(_made_up(letters)[0], ()))]
    return bool(prompts) and all("never_called" in prompt for prompt in prompts)


def needed_repairs(render: Render, fixed: Collection[Repair] = ()) -> frozenset[Repair]:
    """The `fixed` repairs, and the fewest others under which the template loses the least."""
    conversations = list(map(_made_up, _CONVERSATIONS))
    as_result, as_user = (render(_made_up(letters)[0], [history.with_calls_as_text]) for letters in ("U1R", "U1U"))
    if as_result and as_result == as_user:  # a fetched page would speak as the user
        fixed = {*fixed, history.with_results_as_text}

    def faults(repairs: Collection[Repair]) -> int:
        return sum(_faults(render(messages, repairs), words) for messages, words in conversations)

    def lightest(heavy: frozenset[Repair]) -> tuple[int, frozenset[Repair]]:
        repairs = heavy | set(_LIGHT)
        least = faults(repairs)
        for repair in reversed(_LIGHT):
            if (found := faults(repairs - {repair})) <= least:
                repairs -= {repair}
                least = found
        return least, repairs

    best = faults(fixed), frozenset(fixed)
    optional = [repair for repair in _HEAVY if repair not in fixed]
    for size in range(len(optional) + 1):
        for chosen in combinations(optional, size):
            if best[0]:
                best = min(best, lightest(frozenset([*fixed, *chosen])), key=itemgetter(0))
    return best[1]


def _made_up(letters: str) -> tuple[Conversation, list[list[str]]]:
    """A conversation, and the words of each of its messages."""
    new_words = (f"Word{number:02}" for number in count())
    messages: Conversation = []
    words = []
    unanswered: list[str] = []
    for before, letter in pairwise(" " + letters):
        if letter == "+":
            continue
        text = "" if letter == "E" or (letter.isdigit() and before != "+") else next(new_words)
        message = {"role": _ROLES.get(letter, "assistant"), "content": text}
        own = [next(new_words) for _ in range(int(letter))] if letter.isdigit() else []
        if own:
            unanswered = [f"call_of_{len(messages)}_{i}" for i in range(len(own))]
            calls = [
                {"id": call_id, "type": "function", "function": {"name": "called", "arguments": {"word": word}}}
                for call_id, word in zip(unanswered, own, strict=True)
            ]
            messages.append(message | {"tool_calls": calls, "reasoning_content": "Hm.", "thinking": "Hm."})
        elif letter == "R":
            messages.append(message | {"tool_call_id": unanswered.pop(0) if unanswered else "call_forgotten"})
        else:
            messages.append(message)
        words.append([text] if text else [])
        words[-1] += own
    return messages, words


def _faults(prompt: str, words: list[list[str]]) -> int:
    """Words that are missing, and messages that begin before the one before them has ended."""
    # A second call may follow the result of the first.
    places = [list(map(prompt.find, own[:2])) for own in words if own and all(word in prompt for word in own)]
    moved = sum(max(before) > min(after) for before, after in pairwise(places))
    return moved + sum(word not in prompt for own in words for word in own)
