"""Trained heads on published weights: each drafter alone, and all of them together.

    python -m benchmarks.real_language [MODEL HEAD] [--kinds prose,code] [--tokens 128]

No prompt here is one that `train-head` sets. Every mode decodes each prompt in turn with the others, round by round.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from typing import Any

import dotspec
from benchmarks.harness import Row, begin, round_by_round, table
from dotspec.bench import PROMPTS, by_position, cpu_name
from dotspec.kernels.isa import ISA

SMOL = "hf:HuggingFaceTB/SmolLM2-{}-Instruct"
HEAD = Path(__file__).parents[1] / "heads/smollm2-360m-instruct.gguf"


def record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


TEXT, WHOLE = {"type": "string", "maxLength": 40}, {"type": "integer"}
SHIPMENT = record(customer_name=TEXT, destination_city=TEXT, number_of_boxes=WHOLE, is_fragile={"type": "boolean"})
EVENT = record(event_title=TEXT, day_of_week=TEXT, start_hour=WHOLE, room_number=WHOLE, organizer_name=TEXT)
# Each kind's prompts, with their schemas.
KINDS: dict[str, list[tuple[str, Any]]] = {
    "prose": [
        (PROMPTS["prose"], None),
        ("Our allotment floods every spring. Talk me through a few things that we could try.", None),
        ("Draft a couple of lines for a card to Uncle Bert, who retires from the railway next week.", None),
        ("In what ways did lighthouses matter to trade before radio?", None),
    ],
    "code": [
        (PROMPTS["code"], None),
        ("I have a dict of word counts. Show Python that prints the ten commonest words as a small bar chart.", None),
    ],
    "edit": [
        (PROMPTS["edit"], None),
        (
            "Change Tuesday to Thursday in this notice, and give me the whole notice back.\n\n"
            "The library's reading room will close early on Tuesday so that the old radiators can be replaced. "
            "Books that fall due on Tuesday may be returned the next morning without a fine. The drop box beside "
            "the north gate stays open all night, and the children's story hour moves to the town hall this week.",
            None,
        ),
    ],
    "JSON": [
        (
            "As JSON: Ines Duarte sends 4 fragile boxes to Porto, and Karl Weber sends 11 sturdy boxes to Bremen.",
            record(shipments={"type": "array", "items": SHIPMENT, "minItems": 2, "maxItems": 2}),
        ),
        ("Put this in JSON. Lena runs the budget review on Monday at 9 in room 214.", EVENT),
    ],
    "other languages": [(PROMPTS["spanish"], None), (PROMPTS["chinese"], None)],
}


def measure(engine: dotspec.Engine, kinds: list[str], tokens: int) -> tuple[list[Row], list[Row]]:
    """Speed-ups over plain decoding, and the head's acceptance."""
    modes: dict[str, dict[str, Any]] = {
        "plain": {"draft_tokens": 0},
        "lookup alone": {"drafter": "lookup"},
        "135M alone": {"drafter": "model"},
        "head alone": {"drafter": "mtp"},
        "default settings": {},
    }
    seconds: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    counts: dict[str, int] = defaultdict(int)
    fixed: dict[str, dict[int, list[dotspec.Stats]]] = defaultdict(lambda: defaultdict(list))
    warm_up = ("", ("Name some uses of copper.", None))
    for kind, (question, schema) in [warm_up, *((name, case) for name in kinds for case in KINDS[name])]:
        prompt = engine.render([{"role": "user", "content": question}])
        options = {"max_tokens": tokens if kind else 32, "json_schema": schema}
        turns = {mode: begin(engine, prompt, **options, **modes[mode]) for mode in modes}
        rates = round_by_round({mode: [turn] for mode, turn in turns.items()})
        text = turns["plain"].sequence.tokens
        assert all(turn.sequence.tokens == text for turn in turns.values())
        stats = {d: engine.generate(prompt, drafter="mtp", draft_tokens=d, **options).stats for d in (1, 3) if kind}
        for name in (kind, "all") if kind else ():
            counts[name] += (count := len(text) - len(prompt) - 1)
            for mode in modes:
                seconds[name][mode] += count / rates[mode]
            for depth, own in stats.items():
                fixed[name][depth].append(own)

    speeds, acceptance = [], []
    for name in [*kinds, "all"]:
        plain = seconds[name].pop("plain")
        ratios = {mode: plain / own for mode, own in seconds[name].items()}
        speeds.append(Row(name, {"plain, tokens a second": counts[name] / plain} | ratios))
        shares = [100 * at["accepted"] / at["drafted"] for depth in (1, 3) for at in by_position(fixed[name][depth])]
        headings = "at depth 1", "at depth 3: first", "second", "third"
        acceptance.append(Row(name, dict(zip(headings, shares, strict=False))))
    return speeds, acceptance


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.real_language", description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOL.format("360M"))
    parser.add_argument("head", nargs="?", default=HEAD)
    parser.add_argument("--kinds", default=",".join(KINDS))
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--threads", type=int, default=2)
    given = parser.parse_args()
    with dotspec.load(given.model, head=given.head, draft=SMOL.format("135M"), threads=given.threads) as engine:
        speeds, acceptance = measure(engine, given.kinds.split(","), given.tokens)
    print(f"{cpu_name()}, {ISA.name}, {given.threads} threads")
    print(f"\nSpeed as a multiple of plain decoding's:\n\n{table(speeds)}")
    print(f"\nPercent of the head's drafts that were accepted:\n\n{table(acceptance)}")


if __name__ == "__main__":
    main()
