"""The timing model against cycles counted on a Hopper card, on shapes that it was not developed with.

python benchmarks/clock/silicon.py build DIR    compiles the kernels, anywhere
python benchmarks/clock/silicon.py time DIR     on the GPU host: models and times them, and writes silicon.json
python benchmarks/clock/silicon.py              judges silicon.json
"""

import json
import multiprocessing
import shutil
import sys
from contextlib import closing
from pathlib import Path

import pandas
import torch

from fmhatune.build.artifact import read_artifact
from fmhatune.build.provider import fetch_all, open_provider
from fmhatune.emulator import clock
from fmhatune.estimate.modelled import time_fa4, time_ours
from fmhatune.launch.call import completed
from fmhatune.launch.on_gpu import GpuKernel
from fmhatune.measure.rotation import Rotation
from fmhatune.operations import operation_of
from fmhatune.operations.operation import Case
from fmhatune.peers.kernels import Fa4Peer
from fmhatune.records import Variant
from fmhatune_kernels.problem import Problem

RECORD = Path(__file__).with_name("silicon.json")
CONFIGS = 48
SHAPES = {
    "grouped prefill": Problem.of(128, 2600, batch=1, heads=32, kv_heads=8, causal=True),
    "cross attention": Problem.of(128, 1100, 5000, batch=3, heads=20),
    "small decoder": Problem.of(64, 1024, batch=6, heads=25, causal=True),
    "image patches": Problem.of(64, 1370, batch=12, heads=16),
    "wide heads": Problem.of(256, 6000, batch=2, heads=16, causal=True),
    "short encoder": Problem.of(128, 700, batch=16, heads=24),
}


def build(root: Path) -> None:
    """A folder for each shape, with a folder for each kernel in it."""
    with closing(open_provider()) as provider:
        for name, problem in SHAPES.items():
            configs = provider.space("sm90", problem.spec, {}).sample(CONFIGS, seed=0)
            for artifact in fetch_all(provider, [Variant("sm90", problem.spec, config) for config in configs]):
                if not artifact.error:
                    shutil.copytree(artifact.folder, root / name / artifact.folder.name)
            shutil.copytree(provider.fetch_fa4("sm90", problem), root / name / "fa4")


def model(folder: Path) -> int:
    problem = SHAPES[folder.parent.name]
    is_fa4 = folder.name == "fa4"
    timings = time_fa4(folder, problem, clock.machine_for("sm90")) if is_fa4 else time_ours(folder, problem)
    return sum(timing.cycles for timing in timings)


def time_all(root: Path) -> None:
    """The calls are those of a search: random inputs, in more sets than the L2 holds."""
    from meter import Meter

    folders = [folder for name in SHAPES for folder in sorted((root / name).iterdir())]
    with multiprocessing.Pool() as pool:
        modelled = dict(zip(folders, pool.map(model, folders, 1), strict=True))
    meter, rows = Meter(), []
    for name, problem in SHAPES.items():
        inputs = operation_of(problem.spec).checks().make_call(Case(name, problem), torch.device("cuda"))
        peer = Fa4Peer(root / name / "fa4", problem.spec)
        calls = Rotation(problem, completed(peer.signature, inputs, peer.sm_count)).calls
        for folder in sorted((root / name).iterdir()):
            kernel = peer if folder.name == "fa4" else GpuKernel(folder)
            config = "fa4" if kernel is peer else " ".join(map(str, read_artifact(folder).variant.config.values()))
            cycles, microseconds = meter.read(lambda n, kernel=kernel, calls=calls: kernel(calls[n]), len(calls))
            figures = {"cycles": round(cycles), "us": round(microseconds, 2), "modelled": modelled[folder]}
            rows.append({"shape": name, "config": config, **figures})
    lines = ",\n".join(map(json.dumps, rows))
    RECORD.write_text(f'{{"card": "{torch.cuda.get_device_name()}", "kernels": [\n{lines}\n]}}\n')


def spearman(rows: pandas.DataFrame) -> float:
    return rows["cycles"].rank().corr(rows["modelled"].rank())


def judge() -> None:
    record = json.loads(RECORD.read_text())
    kernels = pandas.DataFrame(record["kernels"]).eval("error = modelled / cycles - 1")
    for name, rows in kernels.groupby("shape", sort=False):
        faster_half = rows.nsmallest(len(rows) // 2, "cycles")
        order = f"Spearman {spearman(rows):.3f}, and {spearman(faster_half):.2f} in the faster half"
        regret = rows["cycles"][rows["modelled"].idxmin()] / rows["cycles"].min() - 1
        errors = f"median error {rows['error'].abs().median():.1%}, largest {rows['error'].abs().max():.1%}"
        fa4 = rows["error"][rows["config"] == "fa4"].item()
        spread = f"{len(rows)} kernels, the slowest {rows['cycles'].max() / rows['cycles'].min():.1f} times the fastest"
        print(f"{name}: {spread}; {errors}, FA4's {fa4:+.1%}; {order}; its choice loses {regret:.1%}")
    print(f"On an {record['card']} the median error is {kernels['error'].abs().median():.1%} (target: 10%).")
    print(f"The median clock was {(kernels['cycles'] / kernels['us']).median():,.0f} MHz.")


if __name__ == "__main__":
    if sys.argv[1:]:
        {"build": build, "time": time_all}[sys.argv[1]](Path(sys.argv[2]))
    else:
        judge()
