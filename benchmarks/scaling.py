"""Whether CPU time and memory grow faster than the job, and what a refusal costs: `python -m benchmarks.scaling`.

The model is fable, whose own work is so small that anything else shows. Each figure comes from a process of its own,
forked after a warm-up, so it needs Linux. Memory is the rise in peak RSS.
"""

import contextlib
import multiprocessing
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import dotspec

TOOLS_TEMPLATE = (
    "{% if tools %}Use <tool_call>JSON</tool_call> for {{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
ENGINE = dotspec.load("fable", threads=1, context=32768, cache_bytes=0, chat_template=TOOLS_TEMPLATE)
HUGE = "a b c 1 " * (2 << 20)  # 16 MB
HUGE_IDS = [1] * 10**7


def user(text: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": text}]


def reply(count: int, **options: Any) -> None:
    list(ENGINE.stream("Mira was", max_tokens=count, ignore_eos=True, draft_tokens=2, **options))


def call_a_tool(count: int) -> None:
    schema = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
    tools = [{"type": "function", "function": {"name": f"tool_{i}", "parameters": schema}} for i in range(count)]
    ENGINE.chat(user("Go."), tools=tools, tool_choice="required", max_tokens=20)


JOBS: dict[str, tuple[int, Callable[[int], object]]] = {  # the usual size, and the job
    "Prompt tokens": (500, lambda count: ENGINE.generate([i % 800 for i in range(count)], max_tokens=1)),
    "Reply tokens": (200, reply),
    "Stop strings of 1,000 characters": (64, lambda n: reply(200, stop=[f" {i}" + "x" * 1000 for i in range(n)])),
    "Tools, one required": (10, call_a_tool),
    "Prompts in a batch": (100, lambda n: ENGINE.generate_batch([f"Mira was {i}" for i in range(n)], max_tokens=4)),
}
REFUSALS: dict[str, Callable[[], object]] = {
    "16 MB of raw text": lambda: ENGINE.generate(HUGE),
    "16 MB as a chat": lambda: ENGINE.chat(user(HUGE)),
    "16 MB in a batch": lambda: ENGINE.generate_batch(["Mira", HUGE]),
    "16 MB as a choice to score": lambda: ENGINE.score("Mira", [HUGE]),
    "10 million token ids": lambda: ENGINE.generate(HUGE_IDS),
    "A regex of 16 MB": lambda: ENGINE.generate("Mira", regex=HUGE),
    "A sequence past `sequence_bytes`": lambda: SMALL.generate(HUGE_IDS[:30000]),
}
SMALL = dotspec.load("fable", threads=1, context=32768, sequence_bytes=1 << 20)


def peak_megabytes() -> float:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) / 1024


def measure(job: Callable[[], object], refused: bool = False) -> str:
    """Two cells of a table: CPU seconds and megabytes."""

    def child() -> None:
        reply(1)  # a forked process starts with none of its code in memory
        before, started, error = peak_megabytes(), time.process_time(), None
        try:
            job()
        except dotspec.DotspecError as caught:
            error = caught
        cells = f"{time.process_time() - started:.2f} | {peak_megabytes() - before:.0f}"
        sender.send(cells if bool(error) == refused else f"{error or 'not refused'} |")

    receiver, sender = multiprocessing.Pipe(duplex=False)
    multiprocessing.get_context("fork").Process(target=child).start()
    sender.close()
    with contextlib.suppress(EOFError):
        return receiver.recv()
    return "crashed |"


def main() -> None:
    for _, job in JOBS.values():
        job(2)
    print("| Job | Usual size | s | MB | Ten times: s | MB |\n|---|---:|---:|---:|---:|---:|")
    for name, (size, job) in JOBS.items():
        cells = [measure(lambda job=job, count=count: job(count)) for count in (size, 10 * size)]
        print(f"| {name} | {size} | {' | '.join(cells)} |", flush=True)
    print("\n| Refusal | s | MB |\n|---|---:|---:|")
    for name, refusal in REFUSALS.items():
        print(f"| {name} | {measure(refusal, refused=True)} |", flush=True)


if __name__ == "__main__":
    main()
