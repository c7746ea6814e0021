"""The whole method in one file: a hybrid trunk, its MTP head, and rounds of draft, verify, rollback and catch-up.

It reads fable, the bundled Qwen3.5-style model, with NumPy and gguf. From dotspec it takes only the tokenizer.
Nothing here is fast. docs/SPECULATIVE.md walks through it.
"""

from dataclasses import dataclass, field
from importlib.resources import files

import gguf
import numpy as np

from dotspec.tokenizer import Tokenizer

Array = np.ndarray

# The model ------------------------------------------------------------------------------------------------------------


def rms(x: Array, weight: Array | float = 1.0) -> Array:
    return weight * x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + 1e-6)


def sigmoid(x: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(x / 2)


def silu(x: Array) -> Array:
    return x * sigmoid(x)


@dataclass
class Cache:
    """What one block remembers: an entry for each position, so that to forget is to cut a list short.

    An attention block's entry is that position's key and value. A recurrent block's is its input and its *whole matrix*
    after that position. That is the plain way to undo a recurrence. The engine keeps one matrix and a short log.
    """

    entries: list[tuple[Array, Array]] = field(default_factory=list)

    def rewind(self, length: int) -> None:
        del self.entries[length:]


class Model:
    def __init__(self, path: object = files("dotspec") / "data" / "fable-q8_0.gguf") -> None:
        reader = gguf.GGUFReader(str(path))
        self.keys = {name.removeprefix("qwen35."): item.contents() for name, item in reader.fields.items()}
        self.w = {t.name.removesuffix(".weight"): gguf.dequantize(t.data, t.tensor_type) for t in reader.tensors}
        self.layers = self.keys["block_count"] - 1  # the last block in the file is the head's
        self.tokenizer = Tokenizer(self.keys)

    def trunk(self, tokens: list[int], caches: list[Cache]) -> Array:
        """One pass over any number of tokens. Returns each one's hidden state, after the final norm."""
        x = self.w["token_embd"][tokens]
        for layer, cache in enumerate(caches):
            x = self.block(layer, x, cache)
        return rms(x, self.w["output_norm"])

    def head(self, hidden: Array, tokens: list[int], cache: Cache) -> Array:
        """For each pair of a state and the token *after* it, a guess at the trunk's state after that token."""
        w = self.weights_of(self.layers)
        embedded, hidden = rms(self.w["token_embd"][tokens], w["nextn.enorm"]), rms(hidden, w["nextn.hnorm"])
        x = np.hstack([embedded, hidden]) @ w["nextn.eh_proj"].T
        return rms(self.block(self.layers, x, cache), w["nextn.shared_head_norm"])

    def pick(self, hidden: Array) -> list[int]:
        """The likeliest next token for each state. Trunk and head share the output matrix, here the embedding."""
        return (hidden @ self.w["token_embd"].T).argmax(axis=-1).tolist()

    def weights_of(self, layer: int) -> dict[str, Array]:
        return {name.split(".", 2)[2]: value for name, value in self.w.items() if name.startswith(f"blk.{layer}.")}

    def block(self, layer: int, x: Array, cache: Cache) -> Array:
        w = self.weights_of(layer)
        mix = self.delta_net if "ssm_a" in w else self.attention
        x = x + np.array([mix(w, row, cache) for row in rms(x, w["attn_norm"])])
        u = rms(x, w["post_attention_norm"])
        return x + (silu(u @ w["ffn_gate"].T) * (u @ w["ffn_up"].T)) @ w["ffn_down"].T

    def attention(self, w: dict[str, Array], x: Array, cache: Cache) -> Array:
        width, position = self.keys["attention.key_length"], len(cache.entries)
        q, gate = (w["attn_q"] @ x).reshape(-1, 2, width).swapaxes(0, 1)  # each (heads, width)
        k, v = ((w[name] @ x).reshape(-1, width) for name in ("attn_k", "attn_v"))
        q, k = self.rope(rms(q, w["attn_q_norm"]), position), self.rope(rms(k, w["attn_k_norm"]), position)
        cache.entries.append((k, v))
        keys, values = (np.repeat(part, len(q) // len(k), axis=1) for part in zip(*cache.entries, strict=True))
        scores = np.einsum("hd,phd->hp", q, keys) / np.sqrt(width)
        shares = np.exp(scores - scores.max(axis=1, keepdims=True))
        mixed = np.einsum("hp,phd->hd", shares / shares.sum(axis=1, keepdims=True), values)
        return w["attn_output"] @ (mixed * sigmoid(gate)).ravel()

    def rope(self, x: Array, position: int) -> Array:
        half = self.keys["rope.dimension_count"] // 2
        angles = position * self.keys["rope.freq_base"] ** -(np.arange(half) / half)
        turned = (x[:, :half] + 1j * x[:, half : 2 * half]) * np.exp(1j * angles)
        return np.hstack([turned.real, turned.imag, x[:, 2 * half :]]).astype(np.float32)

    def delta_net(self, w: dict[str, Array], x: Array, cache: Cache) -> Array:
        """A memory of fixed size: each head has a matrix that maps keys to values, and every token corrects it."""
        width, key_heads, heads = (self.keys[f"ssm.{key}"] for key in ("state_size", "group_count", "time_step_rank"))
        inputs, taps = w["attn_qkv"] @ x, w["ssm_conv1d"].T  # taps: (4, channels), the oldest first
        recent = np.array([*(earlier for earlier, _ in cache.entries[1 - len(taps) :]), inputs])
        qkv = silu((recent * taps[-len(recent) :]).sum(axis=0)).reshape(-1, width)
        q, k, v = np.split(qkv, [key_heads, 2 * key_heads])
        q, k = (np.tile(p / np.sqrt((p**2).sum(1, keepdims=True) + 1e-6), (heads // key_heads, 1)) for p in (q, k))
        decay = np.exp(w["ssm_a"] * np.logaddexp(0, w["ssm_alpha"] @ x + w["ssm_dt.bias"]))
        matrix = cache.entries[-1][1] if cache.entries else np.zeros((heads, width, width), np.float32)
        matrix = matrix * decay[:, None, None]
        delta = sigmoid(w["ssm_beta"] @ x)[:, None] * (v - np.einsum("hk,hkv->hv", k, matrix))
        matrix = matrix + k[:, :, None] * delta[:, None, :]
        cache.entries.append((inputs, matrix))
        read = np.einsum("hk,hkv->hv", q / width**0.5, matrix)
        return w["ssm_out"] @ (rms(read, w["ssm_norm"]).ravel() * silu(w["attn_gate"] @ x))


# Decoding -------------------------------------------------------------------------------------------------------------


def decode_plainly(model: Model, prompt: list[int]) -> list[int]:
    """A pass for every token."""
    caches, text, unread = [Cache() for _ in range(model.layers)], list(prompt), prompt
    while len(text) == len(prompt) or text[-1] not in model.tokenizer.end_tokens:
        unread = model.pick(model.trunk(unread, caches)[-1:])
        text += unread
    return text[len(prompt) :]


def decode_with_mtp(model: Model, prompt: list[int], depth: int) -> tuple[list[int], list[int]]:
    """The same tokens in fewer passes. Returns them, and how many drafts each round accepted."""
    caches, head_cache = [Cache() for _ in range(model.layers)], Cache()
    hidden = model.trunk(prompt, caches)  # always the trunk's newest states, which the head has not seen
    text, accepted = prompt + model.pick(hidden[-1:]), []

    while text[-1] not in model.tokenizer.end_tokens:
        # 1. Catch up. Each state goes to the head with the token that it predicted: the shift by one.
        y = model.head(hidden, text[-len(hidden) :], head_cache)[-1:]

        # 2. Draft. The last true pair gave the first guess. For more, the head's own y stands in for the trunk's state.
        drafts = model.pick(y)
        while len(drafts) < depth:
            y = model.head(y, drafts[-1:], head_cache)
            drafts += model.pick(y)
        head_cache.rewind(len(text) - 1)  # the stand-ins go, even those whose guesses turn out right

        # 3. Verify. One pass reads the newest token, which the trunk has picked but not read, and all the drafts.
        hidden = model.trunk(text[-1:] + drafts, caches)
        picks = model.pick(hidden)

        # 4. Accept. A row's pick counts if all the rows before it were fed the right token. No draft is ever emitted.
        emitted = []
        for pick, draft in zip(picks, [*drafts, None], strict=True):
            emitted.append(pick)
            if pick != draft or pick in model.tokenizer.end_tokens:
                break
        text += emitted
        accepted.append(sum(pick == draft for pick, draft in zip(emitted, drafts, strict=False)))

        # 5. Commit, by rolling back the rows that read a wrong token.
        for cache in caches:
            cache.rewind(len(text) - 1)
        hidden = hidden[: len(emitted)]

    return text[len(prompt) :], accepted


if __name__ == "__main__":
    model = Model()
    question = "<|im_start|>user\nTell me a story about Mira the fox.<|im_end|>\n<|im_start|>assistant\n"
    prompt = model.tokenizer.encode(question)
    tokens, accepted = decode_with_mtp(model, prompt, depth=3)
    print(model.tokenizer.decode(tokens[:-1]))
    print(f"\naccepted: {accepted}")
    print(f"passes: {len(accepted)}, where plain decoding takes {len(tokens) - 1}")
    print(f"same tokens: {tokens == decode_plainly(model, prompt)}")
