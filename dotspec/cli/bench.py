"""`dotspec bench`: the measurements of bench.py, as tables."""

from typing import Annotated, Any

import typer

from dotspec import inputs
from dotspec.cli import flags, session, terminal


def bench(
    model: flags.ModelName,
    *,
    prompts: Annotated[str | None, typer.Option(metavar="FILE", help="Your own: one on each line, or JSON.")] = None,
    max_tokens: Annotated[int, typer.Option(min=2, help="The length of each reply.")] = 96,
    repeats: Annotated[int, typer.Option(min=1, help="Time everything so many times, and take medians.")] = 1,
    retune: Annotated[bool, typer.Option("--retune", help="Tune the memory access again, first.")] = False,
    as_json: flags.AsJson = False,
    drafting: flags.Drafting,
    threads: flags.Threads = None,
    draft_tokens: flags.DraftTokens = None,
    draft_vocab: flags.DraftVocab = None,
    temperature: flags.Temperature = None,
) -> None:
    """Measure what speculation gains on this machine."""
    from dotspec.bench import run_bench
    from dotspec.kernels import tuner

    options = flags.Generating(draft_tokens=draft_tokens, draft_vocab=draft_vocab, temperature=temperature).options()
    named = None if prompts is None else inputs.read_prompts(prompts)
    loading: dict[str, Any] = drafting.arguments() | {"threads": threads, "cache_bytes": 0}
    if retune:
        tuner.forget()
    with session.load(model, **loading) as engine, terminal.progress("Timing") as bar:
        result = run_bench(engine, named, max_tokens=max_tokens, repeats=repeats, progress=bar, **options)
    if as_json:
        terminal.write_json(result)
    else:
        _show(result)
    if not result["matched"]:
        terminal.error("Speculation changed the tokens. That is a bug in dotspec; please report it.")
        raise typer.Exit(1)


def _show(result: dict[str, Any]) -> None:
    machine = result["machine"]
    modes = result["modes"]
    drafters = {name: mode for name, mode in modes.items() if name != "plain"}
    terminal.write(f"{result['model']} on {machine['cpu']} ({machine['isa']}, threads: {machine['threads']})\n", "bold")
    if result["note"]:
        terminal.write(f"{result['note']}\n")

    columns = {
        "prompt/s": ("prompt_speed", "{:.0f}"),
        "decode/s": ("decode_speed", "{:.1f}"),
        "speed-up": ("speedup", "{:.2f}x"),
        "with prompt": ("whole_speedup", "{:.2f}x"),
        "per pass": ("tokens_per_pass", "{:.2f}"),
        "accepted": ("acceptance", "{:.0%}"),
    }
    rows = [[name, *(_cell(mode[key], form) for key, form in columns.values())] for name, mode in modes.items()]
    _section("Tokens, over all prompts", ["mode", *columns], rows)

    rows = [
        [name, str(plain["tokens"]), _cell(plain["decode_speed"], "{:.1f}")]
        + [_cell(mode["prompts"][name]["speedup"], "{:.2f}x") for mode in drafters.values()]
        for name, plain in modes["plain"]["prompts"].items()
    ]
    _section("Speed-up of decoding, by prompt", ["prompt", "tokens", "plain/s", *drafters], rows)

    rows = [
        [str(at + 1), *(_acceptance(mode["by_position"], at) for mode in drafters.values())]
        for at in range(max(len(mode["by_position"]) for mode in drafters.values()))
    ]
    _section("Drafts accepted, by position in the round", ["position", *drafters], rows)

    rows = [
        [name, *(_cell(seconds and 1000 * seconds, "{:.2f}") for seconds in mode["round_seconds"].values())]
        for name, mode in modes.items()
    ]
    _section("Milliseconds in a round", ["mode", *modes["plain"]["round_seconds"]], rows)

    costs = result["row_costs"]
    rows = [["ms", *(f"{1000 * c['seconds']:.1f}" for c in costs)], ["ratio", *(f"{c['relative']:.2f}" for c in costs)]]
    _section("The cost of a verify pass", ["rows", *(str(cost["rows"]) for cost in costs)], rows)

    tuning = result["tuning"]
    origin = "timed here; --retune does it again" if tuning["timed"] else "defaults: a small model, or a busy machine"
    rows = [[name.replace("_", " "), *map(str, tuning[name].values())] for name in ("one_row", "more_rows")]
    header = ["pass", "streams", "bytes ahead", "prefetches", "task bytes"]
    _section(f"Reading memory ({origin})", header, rows)

    differing = ", ".join(name for name, mode in modes.items() if not mode["matched"])
    verdict = f"Tokens DIFFERED from plain decoding in: {differing}" if differing else "Tokens matched in every mode"
    terminal.write(f"\n{verdict}.\n", "bold")


def _section(title: str, header: list[str], rows: list[list[str]]) -> None:
    if rows:
        terminal.write(f"\n{title}\n", "cyan")
        terminal.write_table(rows, header)


def _cell(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)


def _acceptance(positions: list[dict[str, int]], at: int) -> str:
    if at >= len(positions):
        return "-"
    return f"{positions[at]['accepted'] / positions[at]['drafted']:.0%} of {positions[at]['drafted']}"
