"""Default settings against plain decoding, on published weights.

    python -m benchmarks.real_language MODEL [--kinds prose,code] [--thinking] [--peer "PATH/TO/llama-server FLAGS"]...

No prompt here is one that `train-head` sets, or that a drafter was tuned on. The two modes decode each prompt in turn,
round by round. Each reply starts with a planner that has learnt nothing, as in `dotspec run`.
"""

import argparse
import contextlib
import shlex
import statistics
from typing import Any

import dotspec
from benchmarks import peers
from benchmarks.harness import Row, begin, round_by_round, table
from dotspec.bench import PROMPTS, cpu_name
from dotspec.drafters.planner import Planner
from dotspec.kernels.isa import ISA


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
        ("My sister wants to start running at fifty. How should she go about it?", None),
        ("Why did the printing press spread so quickly across Europe?", None),
        ("Tell a bedtime story about a tram that wanted to see the sea.", None),
        ("What should a small bakery think about before it opens a second shop?", None),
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


def one_prompt(
    engine: dotspec.Engine, question: str, others: dict[str, peers.Runner], **options: Any
) -> dict[str, float]:
    messages = [{"role": "user", "content": question}]
    options = {"seed": 0} | engine.default_options(messages, **options) | options
    plain = begin(engine, messages, draft_tokens=0, **options)
    default = begin(engine, messages, **options)
    default.decoder.planner = Planner()  # type: ignore[attr-defined]
    rates = round_by_round({"plain": [plain], "default": [default]})
    assert plain.sequence.tokens == default.sequence.tokens
    stats = default.sequence.log.stats
    figures = rates | {
        "speed-up": rates["default"] / rates["plain"],
        "tokens a pass": 1 + stats.accepted / stats.passes,
    }
    prompt = plain.sequence.tokens[: plain.sequence.prompt_length]
    count = len(plain.sequence.tokens) - len(prompt)
    return figures | {name: 1 / run(prompt, count).step for name, run in others.items()}


def geometric_means(label: str, runs: list[dict[str, float]]) -> Row:
    return Row(label, {column: statistics.geometric_mean(run[column] for run in runs) for column in runs[0]})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.real_language", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--kinds", default=",".join(KINDS))
    parser.add_argument("--thinking", action="store_true", help="think, at the model's own sampling settings")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--peer", type=shlex.split, action="append", default=[], help="a server to time too, greedily")
    parser.add_argument("--python", help="a Python that has llama-cpp-python, to time that too")
    given = parser.parse_args()
    options = {"max_tokens": given.tokens, "thinking": given.thinking} | ({} if given.thinking else {"temperature": 0})

    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(dotspec.load(given.model, draft=given.draft, threads=given.threads))
        path = engine.model.weights.file.path
        servers = {f"peer {i}": peers.server(command, path, given.threads) for i, command in enumerate(given.peer, 1)}
        servers |= {"llama.cpp": peers.binding(given.python, path, given.threads)} if given.python else {}
        others = {name: stack.enter_context(server) for name, server in servers.items()}
        print(f"{cpu_name()}, {ISA.name}, {given.threads} threads: {engine.chat('Hi', max_tokens=1).stats.reason}")
        one_prompt(engine, "Name some uses of copper.", others, **options | {"max_tokens": 16})
        runs = {
            kind: [
                one_prompt(engine, question, others, json_schema=schema, **options) for question, schema in KINDS[kind]
            ]
            for kind in given.kinds.split(",")
        }
    rows = [geometric_means(kind, own) for kind, own in runs.items()]
    rows.append(geometric_means("all", [run for own in runs.values() for run in own]))
    print(f"\nTokens a second, as geometric means over the prompts:\n\n{table(rows)}")


if __name__ == "__main__":
    main()
