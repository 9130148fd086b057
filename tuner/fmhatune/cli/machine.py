"""`tune doctor` and `tune emulate`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from fmhatune.cli import options, output
from fmhatune.errors import UsageError
from fmhatune.estimate.explanation import Explanation
from fmhatune.host import machine


def doctor(as_json: options.Json = False) -> None:
    """Say what this machine can do, and how to get the rest."""
    from fmhatune.host.doctor import examine

    abilities, arch = examine(), machine.resolve_arch("auto")
    if as_json:
        gpus = [asdict(card) for card in machine.cards()]
        output.emit({"arch": arch, "gpus": gpus, "abilities": [asdict(ability) for ability in abilities]})
        return
    output.table(["can", "", ""], [(each.name, "yes" if each.ok else "no", each.detail) for each in abilities])
    output.say(f"--arch auto is {arch} here, with {machine.cores()} cores for builds.")


def emulate(
    folder: Annotated[Path, Argument(metavar="DIR", help="A launch folder, as from `tune check --dump`.")],
    out: Annotated[Path | None, Option(metavar="DIR2", help="Write it again, with the buffers as they end.")] = None,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, metavar="S", help="Decides the order of warps, and fusing.")] = 0,
    steps: Annotated[
        int | None, Option(min=1, max=2**62, metavar="N", help="Stop a cluster after about N instructions.")
    ] = None,
    strict: Annotated[bool, Option("--strict", help="Demand every fence and wait that the PTX manual does.")] = False,
    cycles: Annotated[bool, Option("--cycles", help="Also time the launch on the timing model.")] = False,
    as_json: options.Json = False,
) -> None:
    """Run a launch folder on the CPU, looking for deadlocks, races and bad accesses."""
    from fmhatune import emulator

    launch = emulator.load_launch(folder)
    outcome = emulator.run(launch, seed, steps or emulator.STEP_LIMIT, strict)
    found = _model(folder, outcome.findings) if cycles else None
    if out:
        emulator.save_launch(launch, out)
    if as_json:
        findings = [{"kind": each.kind, "message": each.message} for each in outcome.findings]
        timed = {"cycles": found and found.cycles, "model": found and found.to_json()} if cycles else {}
        output.emit({"findings": findings, **timed})
    else:
        text = "\n".join(f"{each.kind}: {each.message}" for each in outcome.findings)
        for line in text.splitlines() or ["no findings"]:
            output.say(line)
        if found:
            output.say(f"{found.cycles:,} cycles ({found.modelled_us:,.1f} us): {found.verdict}.")
            output.say(found.label)
    if outcome.findings:
        raise Exit(1)


def _model(folder: Path, findings: Sequence[object]) -> Explanation | None:
    """Times a launch folder as it is on disk. None if one of its `findings` keeps the kernel from ending."""
    from fmhatune import emulator
    from fmhatune.emulator import clock
    from fmhatune.estimate.modelled import explanation_of

    try:
        return explanation_of([clock.time_launch(emulator.load_launch(folder))])
    except UsageError:
        if findings:
            return None
        raise
