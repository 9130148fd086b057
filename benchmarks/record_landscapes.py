"""Records whole landscapes, for judging the search and the estimate with no GPU.

python benchmarks/record_landscapes.py build land.bundle                anywhere
python benchmarks/record_landscapes.py time land.bundle DIR [NAME...]   on the GPU host
"""

import random
import sys
import time
from contextlib import closing
from pathlib import Path

from fmhatune.build.bundle import write_bundle
from fmhatune.build.provider import fetch_all, open_provider
from fmhatune.devices.replay import Landscape
from fmhatune.measure.contender import DUEL, TRIAL
from fmhatune.measure.ratio import time_ratio
from fmhatune.records import Variant
from fmhatune.search.context import TuningContext
from fmhatune_kernels.problem import Problem

# None is among the shapes on which the defaults were chosen or the estimate was fitted.
SHAPES = {
    "encoder": Problem.of(64, 512, batch=24, heads=12),
    "prefill": Problem.of(128, 3000, batch=1, heads=28, kv_heads=4, causal=True),
    "chunk": Problem.of(128, 256, 6144, batch=2, heads=32, kv_heads=8, causal=True),
    "vision": Problem.of(64, 256, batch=64, heads=16),
    "prompts": Problem.of(128, 900, batch=4, heads=24, kv_heads=8, causal=True),
    "shard": Problem.of(128, 5200, batch=1, heads=8, kv_heads=1, causal=True),
}
KNOBS = {
    "tile_m": [128, 192],
    "thread_layout": ["2wg", "2wg_pingpong", "3wg", "3wg_pingpong"],
    "kv_stages": [2, 4],
    "rescale": ["lazy", "speculative"],
    "q_path": ["smem"],
    "o_path": ["smem"],
    "ctas": [1],
}
TILE_N = {64: [64, 96, 128], 128: [64, 80, 96, 128]}
CLOSE_UP = 16  # The best are timed again together, since a search is judged by which of them it finds.


def build(path: Path) -> None:
    with closing(open_provider()) as provider:
        variants = []
        for spec in dict.fromkeys(problem.spec for problem in SHAPES.values()):
            space = provider.space("sm90", spec, {**KNOBS, "tile_n": TILE_N[spec.hd]})
            variants += [Variant("sm90", spec, config) for config in (space.default, *map(space.config, space.points))]
        write_bundle(path, provider, fetch_all(provider, variants))


def record(context: TuningContext, problem: Problem) -> Landscape:
    """Each variant races the default."""
    assert context.gpu
    space = context.provider.space(context.arch, problem.spec, {**KNOBS, "tile_n": TILE_N[problem.hd]})
    _, default = context.try_config(problem, space.default)
    (usual,) = context.gpu.race(problem, [default], DUEL[context.timing])
    times, spills, contenders, noise = {}, {}, {}, []
    start = time.monotonic()
    for point in space.points:
        result, contenders[point] = context.try_config(problem, space.config(point))
        times[point], spills[point] = None, result.resources.spill_bytes or 0
        if result.status == "ok":
            own, other = context.gpu.race(problem, [contenders[point], default], TRIAL[context.timing])
            times[point] = round(usual.time_us * time_ratio(own, other).median, 2)
            noise += [round(sample / own.time_us, 4) for sample in own.samples_us]
    trial_seconds = round((time.monotonic() - start) / len(space), 3)
    best = sorted(filter(times.get, times), key=lambda point: times[point] or 0)[:CLOSE_UP]
    *again, other = context.gpu.race(problem, [*map(contenders.__getitem__, best), default], DUEL[context.timing])
    times |= {p: round(usual.time_us * time_ratio(own, other).median, 2) for p, own in zip(best, again, strict=True)}
    about = (problem, context.arch, context.gpu.card.name, context.study(problem).source_hash, space.knobs)
    return Landscape(*about, times, spills, random.Random(0).sample(noise, min(len(noise), 200)), trial_seconds)


if __name__ == "__main__":
    if sys.argv[1] == "build":
        build(Path(sys.argv[2]))
    else:
        with TuningContext.open(bundle=sys.argv[2]) as workshop:
            for name in sys.argv[4:] or SHAPES:
                record(workshop, SHAPES[name]).write(Path(sys.argv[3], f"{name}.json"))
