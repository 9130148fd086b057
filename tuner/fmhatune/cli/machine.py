"""`tune doctor` and `tune emulate`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from fmhatune.cli import options, output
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
    seed: Annotated[int, Option(min=0, max=2**32 - 1, metavar="S", help="Decides the order of warps and copies.")] = 0,
    steps: Annotated[
        int | None, Option(min=1, max=2**62, metavar="N", help="Stop a cluster after about N instructions.")
    ] = None,
    strict: Annotated[bool, Option("--strict", help="Demand every fence and wait that the PTX manual does.")] = False,
    as_json: options.Json = False,
) -> None:
    """Run a launch folder on the CPU, looking for deadlocks, races and bad accesses."""
    from fmhatune import emulator

    launch = emulator.load_launch(folder)
    outcome = emulator.run(launch, seed, steps or emulator.STEP_LIMIT, strict)
    if out:
        emulator.save_launch(launch, out)
    if as_json:
        output.emit({"findings": [{"kind": each.kind, "message": each.message} for each in outcome.findings]})
    else:
        for line in "\n".join(f"{each.kind}: {each.message}" for each in outcome.findings).splitlines() or [
            "no findings"
        ]:
            output.say(line)
    if outcome.findings:
        raise Exit(1)
