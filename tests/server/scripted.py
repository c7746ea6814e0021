"""A real GGUF model whose weights spell fixed replies, for output that fable was never taught.

Its blocks add nothing to the residual stream, so each token alone decides the next: the embedding names a state, and
the output matrix maps the state to its successor. Every piece of a reply is a token of its own, which no text encodes
to. A prompt's last byte picks the reply.
"""

from pathlib import Path

import numpy as np
from gguf import TokenType

from tests.fixtures.synthetic_gguf import END_TOKEN, VOCAB_SIZE, build_model
from tests.fixtures.synthetic_tokenizer import BYTE_TOKENS, TOKENS

PIECE = 7  # bytes; markers and characters get split across tokens
WIDTH = 128

FORMS = {  # what the template shows the model, and the two calls that the model then writes
    "qwen3": (
        "<tool_call>JSON</tool_call>",
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich", "days": 2}}\n</tool_call>\n'
        '<tool_call>{"name":"clock","arguments":{}}</tool_call>',
    ),
    "qwen3.5": (
        "<tool_call><function=NAME></function></tool_call>",
        "<tool_call>\n<function=weather>\n<parameter=city>\nZürich\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
        "</function>\n</tool_call>\n<tool_call>\n<function=clock>\n</function>\n</tool_call>",
    ),
    "gemma4": (
        "<|tool_call>call:NAME{}<tool_call|>",
        '<|tool_call>call:weather{city:<|"|>Zürich<|"|>,days:2}<tool_call|><|tool_call>call:clock{}<tool_call|>',
    ),
}
# The prompt ends in "!" to think, "?" to call, the last letter of a tool's result, or else "#".
TEMPLATE = """\
{# <think> #}
{% if tools %}Write FORM to call {{ tools | tojson }}{% endif %}
{% for m in messages %}{{ m.role }}: {{ m.content }}
{% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}
{% endfor %}
{{ '!' if enable_thinking else messages[-1].content if messages[-1].role == 'tool' else '?' if tools else '#' }}"""
REPLIES = {
    "!": "<think>\nLet me see.\n</think>\n\nI know it",
    "y": "Take a hat",
    "t": "Take a coat",
    "#": "No idea, no",
}

WEATHER = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "clock"}},
]
CALLS = [("weather", {"city": "Zürich", "days": 2}), ("clock", {})]
QUESTION = [{"role": "user", "content": "What shall I wear?"}]
# Forced off its script the model has no preference, and would spell <think> since "<" comes before "{".
NO_THINKING = {"logit_bias": {str(ord("<")): -100, str(TOKENS.index("<think>")): -100}}


def write_scripted(path: Path, replies: dict[str, str], template: str) -> Path:
    """`replies` maps the last character of a prompt to the text that follows it."""
    pieces: list[bytes] = []
    successors: dict[int, int] = {}
    for cue, reply in replies.items():
        previous, data = ord(cue), reply.encode()
        while data:
            size = len(data) if len(data) < 2 * PIECE else PIECE
            while size < len(data) and data[:size] in pieces:  # a token has one successor, so none may recur
                size += 1
            pieces.append(data[:size])
            data = data[size:]
            successors[previous] = previous = VOCAB_SIZE + len(pieces) - 1
    embeddings, output = np.zeros((2, VOCAB_SIZE + len(pieces), WIDTH), np.float32)
    embeddings[:, 0] = output[END_TOKEN, 0] = 1  # state 0: the reply is over
    for state, (token, successor) in enumerate(successors.items(), 1):
        embeddings[token] = np.eye(WIDTH)[state]
        output[successor, state] = 1

    file = build_model("llama", layers=1, width=WIDTH, padding=len(pieces), context_length=2048)
    file.metadata["tokenizer.chat_template"] = template
    file.metadata["tokenizer.ggml.tokens"][VOCAB_SIZE:] = ["".join(BYTE_TOKENS[b] for b in piece) for piece in pieces]
    file.metadata["tokenizer.ggml.token_type"][VOCAB_SIZE:] = [int(TokenType.NORMAL)] * len(pieces)
    file.tensors |= {"token_embd.weight": embeddings, "output.weight": output}
    file.tensors["output_norm.weight"] = np.full(WIDTH, 4, np.float32)
    for name in ("blk.0.attn_output.weight", "blk.0.ffn_down.weight"):
        file.tensors[name].data[:] = 0
    return file.write(path)
