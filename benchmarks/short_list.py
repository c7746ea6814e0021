"""What share of real text's tokens the drafter's short list holds, and how long the list is.

    python -m benchmarks.short_list VOCABULARY.gguf TEXT... [--cost 0.33] [--runners-up]

Each text is cut into pieces of 400 tokens, of which the first 50 stand for a prompt. With --runners-up the file is
a whole model, and what is counted is its own greedy pick after each token; the list learns from its logits too.
"""

import argparse
from pathlib import Path

import numpy as np

import dotspec
from dotspec.drafters.short_list import ShortList
from dotspec.gguf_loader import GGUFFile
from dotspec.nn.output import BAND
from dotspec.tokenizer import Tokenizer

PIECE, PROMPT, PIECES = 400, 50, 12


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--cost", type=float, default=0.33, help="the output matrix's share of a trunk pass")
    parser.add_argument("--runners-up", action="store_true")
    given = parser.parse_args()
    tokenizer = Tokenizer(GGUFFile(given.model).metadata)
    engine = dotspec.load(given.model) if given.runners_up else None
    print("| Text | Tokens held | Share of the vocabulary |\n| --- | ---: | ---: |")
    for path in given.texts:
        ids, held, sizes = tokenizer.encode(path.read_text(encoding="utf-8")[:100_000], special=False), [], []
        for start in range(0, len(ids) - PIECE, PIECE)[:PIECES]:
            piece, short = ids[start : start + PIECE], ShortList(len(tokenizer), given.cost)
            logits = engine.logits(piece) if engine else None
            short.observe(piece[:PROMPT])
            for at in range(PROMPT, PIECE):
                held.append((piece[at] if logits is None else int(logits[at - 1].argmax())) in short)
                sizes.append(len(short.bands) * BAND + len(short.singles) if short.is_short else len(tokenizer))
                short.observe(piece[at : at + 1], None if logits is None else logits[at - 1])
        print(f"| {path.stem} | {np.mean(held):.1%} | {np.mean(sizes) / len(tokenizer):.0%} |")


if __name__ == "__main__":
    main()
