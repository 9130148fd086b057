"""How commands speak. Results go to standard output; progress and remarks go to standard error."""

import itertools
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from typer import Exit

from fmhatune.catalog.space import spell
from fmhatune.cli.tables import lines_of
from fmhatune.operations import bytes_of, flops_of
from fmhatune.records import PeerResult, Result, Study
from fmhatune.workload.mix import Mix, totals

_PIPED_WIDTH = 240
_PIECES_A_WRITE = 10_000


def plain(text: object) -> str:
    """The text on one line, with no control character for a terminal to obey."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def _console(stderr: bool = False) -> Console:
    """A console as wide as the terminal, or as COLUMNS says. A pipe gets room for whole lines."""
    has_width = (sys.stderr if stderr else sys.stdout).isatty() or os.environ.get("COLUMNS")
    width = None if has_width else _PIPED_WIDTH
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def say(text: str = "") -> None:
    print(plain(text), flush=True)


def remark(text: str) -> None:
    print(f"{plain(text)}\n", end="", file=sys.stderr, flush=True)  # In one write, since searches run in threads.


def note(text: str) -> None:
    remark(f"note: {text}")


def against(text: str) -> NoReturn:
    remark(text)
    raise Exit(1)


def emit(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def emit_each(values: Iterable[Any], count: int) -> None:
    """Prints what `emit(one_or_all(values))` would, but never holds more than one of the `count` values."""
    encoder = json.JSONEncoder(indent=2, allow_nan=False)
    opening, newline, closing = ("", "\n", "\n") if count == 1 else ("[\n  ", "\n  ", "\n]\n")
    for value in values:
        sys.stdout.write(opening)
        pieces = encoder.iterencode(value)
        while text := "".join(itertools.islice(pieces, _PIECES_A_WRITE)):
            sys.stdout.write(text.replace("\n", newline))
        opening = f",{newline}"
        del value  # Or it would live on while the next one is made.
    sys.stdout.write(closing)


def one_or_all(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else values


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a table that fits the terminal. A heading that starts with `>` aligns its column to the right."""
    cells = [["" if cell is None else plain(cell) for cell in row] for row in rows]
    print("\n".join(lines_of(list(map(plain, headings)), cells, _console().width)), flush=True)


@contextmanager
def progress() -> Iterator[Callable[[str, int, int], None]]:
    """Yields a function of a line, the steps done and their total. A terminal gets a bar, and a log each line."""
    if not sys.stderr.isatty():
        yield lambda line, done, total: remark(f"[{done}/{total}] {line}")
        return
    columns = (BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=_console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task("starting", total=None)
        yield lambda line, done, total: bar.update(task, description=plain(line), completed=done, total=total)


def number(value: float | None, form: str = ".1f") -> str | None:
    return None if value is None else format(value, form)


def knobs(config: Mapping[str, object], unlike: Mapping[str, object] | None = None) -> str:
    return " ".join(
        f"{name}={spell(value)}" for name, value in config.items() if not unlike or unlike.get(name) != value
    )


def where(study: Study) -> str:
    return f"{study.gpu} ({study.arch}), {study.how_timed}" if study.gpu else f"{study.arch}, in the emulator"


def speed(result: Result) -> str:
    """A result's speed in words. An estimate always says that it is one."""
    if result.gb_per_s is not None and result.memory_bound:
        share = result.share_of_bandwidth
        of_card = f", {share:.0%} of the card's measured {result.read_gb_per_s:.0f} GB/s" if share else ""
        return f"{result.gb_per_s:.0f} GB/s{of_card} ({result.tflops:.1f} TFLOP/s)"
    if result.tflops is not None:
        return f"{result.tflops:.1f} TFLOP/s"
    if result.status == "ok" and result.estimated_tflops is not None:
        return f"an estimated {result.estimated_tflops:.0f} TFLOP/s (not measured)"
    return "passed" if result.status == "ok" else result.status


def trial(result: Result) -> str:
    """A line for a trial as it ends, when its speed is still a raw reading."""
    raw = "a raw " * (result.time_us is not None)
    return f"{raw}{speed(result)}  {knobs(result.config)}{f'  {result.detail}' if result.detail else ''}"


def confidence(result: Result) -> str:
    """What a final race adds to a speed."""
    assert result.standing
    final, problem = result.standing, result.study.problem
    work = bytes_of(problem) / 1e3 if result.memory_bound else flops_of(problem) / 1e6
    parts = [f"95% interval {work / final.high_us:.1f} to {work / final.low_us:.1f}"]
    if final.gain:
        parts.append(f"{final.gain:.3f}x the default ({final.gain_low:.3f} to {final.gain_high:.3f})")
    if final.joules:
        parts.append(f"{final.joules:.3g} J a call")
    return "; ".join(parts)


def describe(result: Result) -> None:
    resources = result.resources
    say(f"problem    {result.study.problem}")
    say(f"where      {where(result.study)}")
    say(f"config     {knobs(result.config)}")
    say(f"status     {result.status} ({result.evidence}){f': {result.detail}' if result.detail else ''}")
    if result.tflops or result.estimated_tflops:
        say(f"speed      {speed(result)}{f', {result.time_us:.1f} us' if result.time_us else ''}")
    if result.standing:
        say(f"           {confidence(result)}")
    if result.rel_error is not None:
        say(f"error      {result.rel_error:.2g} (relative L2)")
    if any(vars(resources).values()):  # A Python launcher's are not known.
        say(f"resources  {knobs({name: value for name, value in vars(resources).items() if value is not None})}")


def weighted(mix: Mix, races: Sequence[tuple[Result | None, Sequence[PeerResult]]]) -> None:
    """Prints how a mix of problems fares against each peer."""
    if len(mix) > 1 and (found := totals(mix, races)):
        gpu = next(best.study.gpu for best, _ in races if best)
        say(f"Weighted mean time of a call on the {gpu}, over the {len(mix)} problems or those that a peer ran:")
        headings = ["peer", ">problems", ">ours (us)", ">theirs (us)", ">speedup", ">at worst", "worst shape"]
        figures = [(t.ours_us, t.peer_us, t.peer_us / t.ours_us, t.worst_speedup) for t in found]
        cells = [map(number, each, (".1f", ".1f", ".3f", ".3f")) for each in figures]
        table(headings, [(t.peer, t.problems, *each, t.worst) for t, each in zip(found, cells, strict=True)])


def versus(peer: PeerResult) -> str:
    if peer.speedup is None or peer.interval is None:
        return f"{peer.status}: {peer.detail}" if peer.detail else peer.status
    return f"ours is {peer.speedup:.3f}x ({peer.interval[0]:.3f} to {peer.interval[1]:.3f})"
