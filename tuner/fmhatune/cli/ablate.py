"""`tune ablate`: what one knob is worth."""

import statistics
from typing import TYPE_CHECKING, Annotated

from typer import Option

from fmhatune.catalog.space import spell
from fmhatune.cli import options, output
from fmhatune.cli.problem_flags import Shape, with_shape
from fmhatune.workload import parsing

if TYPE_CHECKING:
    from fmhatune.search.ablate import Ablation, Entry


@with_shape
def ablate(
    shape: Shape,
    knob: Annotated[str, Option(metavar="NAME", help="The knob, such as p_path.")],
    trials: Annotated[
        int | None, Option(min=1, metavar="N", help="For each value. Default: 16, or 3 with no GPU.")
    ] = None,
    pairs: Annotated[
        int | None, Option(min=0, metavar="N", help="For each value. Default: 6, or 2 with no GPU.")
    ] = None,
    seed: options.Seed = 0,
    timing: options.Timing = "sustained",
    settings: options.Set = None,
    bundle: options.BundleFile = None,
    family: options.FamilyFile = None,
    db: options.Db = options.DEFAULT_DB,
    as_json: options.Json = False,
) -> None:
    """Say what one knob is worth: in matched pairs, and best against best after equal budgets."""
    problem, narrowing = shape.problem(), parsing.narrowing(settings)

    from fmhatune.search import ablate as ablating
    from fmhatune.search.context import TuningContext
    from fmhatune.store.results import Store

    store = Store(db)
    with TuningContext.open(shape.arch, bundle, timing, family=family) as context, output.progress() as step:
        usual_trials, usual_pairs = (16, 6) if context.gpu else (3, 2)
        budget = (trials or usual_trials, usual_pairs if pairs is None else pairs, seed)
        found = ablating.ablate(
            context, store, problem, knob, narrowing, *budget, lambda result, *count: step(output.trial(result), *count)
        )
        where = output.where(context.study(problem))
    if as_json:
        output.emit(found.to_json())
    else:
        output.say(f"{problem} on {where}")
        _show(found)
    if not found.bests:
        output.against("no variant passed")


def _row(found: "Ablation", entry: "Entry") -> list[object]:
    result, value = entry.result, found.value(entry)
    matched = found.matched(value)
    return [
        spell(value),
        found.trials[value],
        output.number(result.tflops or result.estimated_tflops),
        f"{entry.ratio.median:.3f}" + f" ({entry.ratio.low:.3f} to {entry.ratio.high:.3f})" * found.measured,
        f"{statistics.geometric_mean(matched):.3f} ({len(matched)}, {min(matched):.3f} to {max(matched):.3f})"
        if matched
        else None,
        output.knobs(vars(result.resources)) if any(vars(result.resources).values()) else None,
    ]


def _show(found: "Ablation") -> None:
    speed = ">TFLOP/s" if found.measured else ">estimated TFLOP/s"
    headings = [
        found.knob,
        ">trials",
        speed,
        ">time: best over best",
        ">in matched pairs (count, range)",
        "its best takes",
    ]
    output.table(headings, [_row(found, entry) for entry in found.bests])
    for value, reason in found.illegal.items():
        output.say(f"{found.knob}={spell(value)}: {reason}")
    output.say(
        f"answer: {spell(found.answer)}{'' if found.measured else ' (by estimates: nothing was timed on a GPU)'}"
    )
    if found.reason:
        output.say(f"reason: {found.reason}")
        output.say(found.models[0].label)
