"""FlashAttention-4's kernels for the timing model's benchmarks, built once into the cache."""

from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from fmhatune.build import cache
from fmhatune.peers import fa4_build


def fa4_folder(spec: fa4_build.Fa4Spec) -> Path:
    folder = cache.entry("fa4", asdict(spec), version("flash-attn-4"), version("nvidia-cutlass-dsl"))
    if not cache.is_whole(folder):
        cache.publish(folder, lambda scratch: fa4_build.build(spec, scratch))
    return folder
