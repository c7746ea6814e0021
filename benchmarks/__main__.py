"""Makes the models, runs the measures, and prints them as Markdown tables. Use an idle machine."""

import argparse
import json
import shlex
import sys
from pathlib import Path

from benchmarks import against_peers, against_plain, on_any_cpu
from benchmarks.harness import Setup, table
from dotspec.bench import cpu_name
from dotspec.kernels.isa import ISA

MEASURES = {
    measure.__name__: measure
    for measure in (
        against_peers.plain,
        against_peers.mtp,
        against_peers.prompt,
        against_peers.longer_prompt,
        against_peers.long_context,
        against_peers.families,
        against_peers.low_bits,
        against_peers.launch,
        against_plain.rows,
        against_plain.useless_head,
        against_plain.after_long_prompt,
        against_plain.too_many_threads,
        against_plain.memory,
        against_plain.sampling,
        against_plain.batching,
        against_plain.chat,
        on_any_cpu.tuning,
        on_any_cpu.between_kernels,
        on_any_cpu.busy_core,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("measures", nargs="*", help=f"any of {', '.join(MEASURES)}; all by default")
    parser.add_argument("--models", type=Path, default=Path("models"), help="where to keep them; about 45 GB for all")
    parser.add_argument("--only", default="", help="run only on the models whose name contains this")
    parser.add_argument("--python", default=sys.executable, help="a Python that has llama-cpp-python")
    parser.add_argument("--server", type=shlex.split, default=[], help="a llama.cpp-style server's path and flags")
    parser.add_argument("--server-name", default="server")
    parser.add_argument(
        "--server-mtp", type=shlex.split, action="append", default=[], help="its flags for one MTP setting"
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also keep the figures in this file, for benchmarks.chart")
    given = parser.parse_args()
    if unknown := set(given.measures) - MEASURES.keys():
        parser.error(f"no such measure: {', '.join(unknown)}")
    setup = Setup(
        given.models,
        given.python,
        given.server,
        given.server_name,
        given.server_mtp,
        given.threads,
        given.repeats,
        given.only,
    )
    print(f"{cpu_name()}, {ISA.name}, {given.threads} threads")
    for name in given.measures or MEASURES:
        rows = list(MEASURES[name](setup))
        print(f"\n{MEASURES[name].__doc__} (`{name}`):\n\n{table(rows)}", flush=True)
        if given.json:
            kept = json.loads(given.json.read_text()) if given.json.exists() else {}
            given.json.write_text(json.dumps(kept | {name: kept.get(name, {}) | dict(rows)}, indent=1))


main()
