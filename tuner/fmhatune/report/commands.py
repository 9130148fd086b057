"""The commands that the views show. Each runs as it is: from any folder, or for a user's own family from its file's."""

import json
import shlex
from pathlib import Path

from fmhatune.records import Result, Study
from fmhatune.report.parts import Command
from fmhatune_kernels.problem import Problem

FIRST_PROBLEM = Problem.of(64, 4096)  # the one that the README starts with
_MORE_TRIALS = 16
_MAIN_KERNELS = "cutlass_(attention|decode|backward)"  # of the built-in families, as the DSL names them


def _line(command: str, study: Study, db: Path, *more: str) -> str:
    flags = ["--arch", study.arch]
    for name, word in study.problem.words().items():
        flag = f"--{name.replace('_', '-')}"
        flags += [flag] if word == "true" else [] if word == "false" else [flag, word]
    flags += ["--family", f"{study.family}.py"] if study.family else []
    return shlex.join(["tune", command, *flags, *more, "--db", str(db.absolute())])


def _given(flag: str, value: str | None) -> list[str]:
    return [flag, value] if value else []


def _pinned(result: Result) -> list[str]:
    return ["--config", json.dumps(dict(result.config), separators=(",", ":"))]


def has_ptx(result: Result) -> bool:
    """Whether fmhatune compiled the kernel, which it does not for a user's Python launcher."""
    return result.resources.registers is not None


def first_search(db: Path) -> Command:
    flags = ["--hd", str(FIRST_PROBLEM.hd), "--seq", str(FIRST_PROBLEM.seq), "--db", str(db.absolute())]
    return Command("Search one problem", shlex.join(["tune", "fmha", *flags]))


def explain(result: Result, db: Path) -> Command:
    line = _line("explain", result.study, db, *_pinned(result), "--store")
    return Command("Run the timing model, and keep its answer for these views", line)


def for_problem(study: Study, tried: int, any_passed: bool, db: Path) -> list[Command]:
    """`tried` is the number of variants of the family that has had the most."""
    same_study = [*_given("--timing", study.timing), *_given("--label", study.label)]
    search = _line("fmha", study, db, *same_study, "--trials", str(tried + _MORE_TRIALS))
    export = _line("export", study, db, *same_study, *_given("--gpu", study.gpu), "--out", "best.json")
    commands = [Command("Export the best config as a table for fmhatune.load", export)] * any_passed
    where = f"on an {study.gpu}" if study.gpu else f"on a machine with no {study.arch} GPU"
    return [*commands, Command(f"Try {_MORE_TRIALS} more variants, {where}", search)]


def ablate(study: Study, knob: str, db: Path) -> Command:
    line = _line("ablate", study, db, *_given("--timing", study.timing), "--knob", knob)
    return Command(f"Give each value of {knob} the same budget", line)


def for_variant(result: Result, db: Path) -> list[Command]:
    study = result.study
    check = _line("check", study, db, *_pinned(result))
    bench = _line("bench", study, db, *_given("--timing", study.timing), *_pinned(result))
    on_a_card = f"on an {study.arch} GPU"
    kernel = f"regex:{'cutlass' if study.family else _MAIN_KERNELS}"
    profiler = shlex.join(["ncu", "--set", "full", "--kernel-name", kernel, "--launch-count", "1"])
    commands = [
        Command("Check it" + ", on a GPU or in the emulator" * has_ptx(result), check),
        Command(f"Time it beside the peers, {on_a_card}", bench),
    ]
    return commands + [Command(f"Profile it with Nsight Compute, {on_a_card}", f"{profiler} {check}")] * has_ptx(result)
