"""Seeded random shapes, strides and masks for a kernel of any spec."""

import random
from dataclasses import replace

from fmhatune.operations.forward.cases import problem_for
from fmhatune.operations.operation import Case


def random_case(spec, seed, longest):
    chance = random.Random(f"{spec} {seed}")

    def length(least=1):
        near_a_tile = max(chance.choice([64, 128, 192, 256]) + chance.randint(-1, 1), least)
        return chance.choice([chance.randint(least, 4), near_a_tile, chance.randint(least, longest)])

    window = (chance.choice([0, length(), length()]), chance.choice([-1, 0, length()]))
    problem = problem_for(spec, length(), length(), window, chance.choice([0.7, 5.0, 50.0]))
    kv_heads = chance.randint(1, 2)
    shape = {"batch": chance.randint(1, 2), "heads": kv_heads * chance.randint(1, 3), "kv_heads": kv_heads}
    packing = [(length(), length()), *((length(0), length(0)) for _ in range(chance.randint(0, 4)))]
    return Case(
        f"seed {seed}",
        replace(problem, **shape, lse=chance.random() < 0.7),
        sm_count=chance.choice([None, 1, 2, 5]),
        strided=chance.random() < 0.5,
        scale=chance.choice([None, 0.03, 0.3]),
        packing=tuple(chance.sample(packing, len(packing))),
    )


def random_cache_case(spec, seed, longest):
    """As `random_case`, with random pages and appending. Most sequences have few queries."""
    case, chance = random_case(spec, seed, longest), random.Random(f"cache {spec} {seed}")
    packed, seq, appended = chance.random() < 0.5, chance.choice([1, 1, 3, 8]), chance.choice([0, 0, 1, 3])
    lengths = [(min(queries, chance.choice([1, 5, 150])) if packed else seq, keys) for queries, keys in case.packing]
    lengths = [(queries, max(keys, queries if packed and appended else appended)) for queries, keys in lengths]
    queries, keys = zip(*lengths, strict=True)
    sizes = {"seq": max(queries), "seq_k": max(keys), "batch": len(lengths)}
    problem = replace(case.problem, **sizes, varlen=packed, page_size=chance.choice([1, 7, 16, 64, 256, 1000]))
    splitting = {"sm_count": chance.choice([case.sm_count, 11, 40])}
    return replace(
        case, problem=problem, packing=tuple(lengths), appended=appended, dense=chance.random() < 0.3, **splitting
    )
