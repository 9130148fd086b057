"""Scripted stand-ins for the compiler and the GPU. They run in real workers, and really crash and hang there."""

import getpass
import json
import os
import random
import socket
import time
from dataclasses import replace
from pathlib import Path

from fmhatune.build.artifact import FILES, Artifact, write_meta
from fmhatune.catalog.families import family_of
from fmhatune.devices.gpu import Gpu
from fmhatune.host.machine import Card
from fmhatune.measure.contender import OURS
from fmhatune.records import Resources, Timing, Verdict

CARD = Card("NVIDIA Stand-in", "sm90", "580.1", "GPU-0", 80 * 2**30)


def _script(config):
    """STAND_IN maps a tile_n, or any knob's `name=value`, to what happens to its variants."""
    scripts = json.loads(os.environ.get("STAND_IN", "{}"))
    keys = [str(config.get("tile_n", "")), *(f"{name}={value}" for name, value in config.items())]
    return next((scripts[key] for key in keys if key in scripts), {})


def _config(contender):
    return json.loads((contender.folder / "kernel.so").read_text())


def compile_into(folder, variant, build_hash, file):
    if _script(variant.config).get("build") == "abort":
        os.abort()
    family = family_of(variant.arch, variant.generator, file)
    plan = family.plan(variant.spec, variant.config)
    for name in FILES:
        (folder / name).write_text(json.dumps(variant.config))
    resources = Resources(plan.smem_bytes, plan.tmem_columns, 128, 0)
    write_meta(Artifact(folder, variant, resources, signature=family.signature(variant.spec, plan)), folder)


def _misbehave(how):
    if how == "crash":
        os.abort()
    if how == "raise":
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    if how == "tell":
        raise RuntimeError(f"{getpass.getuser()}@{socket.gethostname()} cannot load {Path.cwd()}/kernel.so")
    if how == "hang":
        with open("hung.pid", "w") as file:  # noqa: PTH123
            file.write(str(os.getpid()))
        time.sleep(600)


def write_launch_folder(kernel_folder, problem, detail, into):
    into.mkdir(exist_ok=True)
    (into / "kernel.ptx").write_bytes((kernel_folder / "kernel.ptx").read_bytes())
    return "the problem"


def modelled_cycles(kernel_folder, problem):
    return {"modelled_cycles": 193_050, "modelled_sms": 148}


def open_gpu(patience_seconds):
    """On a node of a test's cluster."""
    Gpu.worker_class = "support.standins:GpuWorker"
    return Gpu(replace(CARD, uuid=f"GPU-{os.getpid()}"), patience_seconds)


class GpuWorker:
    """A variant takes 100 us at a tile_n of 128, and more the further it is from that. Peers take 110.

    The card that DYING_CARD names dies in its first check, and one that has died starts no worker.
    """

    def __init__(self, problem, uuid):
        self._grave, self._doomed = Path(f"{uuid}.dead"), uuid == os.environ.get("DYING_CARD")
        if self._grave.exists():
            raise RuntimeError("CUDA error: unknown error")
        self._raced, self._chance = set(), random.Random(problem.seq)
        self._trace = f"{uuid} {problem.seq} {os.environ.get('NODE')}"

    def versions(self):
        return {"torch_version": "stand-in"}

    def refusal(self, contender):
        return "no kernel for this" if contender.maker == "flash" else None

    def check(self, contender):
        if self._doomed:
            self._grave.touch()
            os.abort()
        if contender.maker == OURS:
            how = _script(_config(contender)).get("check")
            if how == "kill the card":
                self._grave.touch()
                os.abort()
            _misbehave(how)
            if how == "wrong":
                return Verdict("wrong", 0.5, "O is off")
        return Verdict("ok", 0.002)

    def check_at_allocation_start(self, contender):
        _misbehave(_script(_config(contender)).get("at allocation start"))
        return self.check(contender)

    def _time(self, contender, final):
        if contender.maker != OURS:
            return 110.0
        config = _config(contender)
        script, first = _script(config), contender not in self._raced
        self._raced.add(contender)
        _misbehave(script.get("final" if final else "race"))
        usual = script.get("us", 100.0 + abs(config.get("tile_n", 128) - 128))
        usual -= sum(config.get(name) == value for name, value in script.get("likes", {}).items())
        return script.get("first_us", usual) if first else usual

    def _samples(self, us, rounds):
        """With NOISY, each has 1% of noise, and the card slows by 3% over the race."""
        if "NOISY" not in os.environ:
            return [us] * rounds
        return [us * (1 + 0.03 * round / rounds) * self._chance.gauss(1, 0.01) for round in range(rounds)]

    def race(self, contenders, pace):
        if log := os.environ.get("RACE_LOG"):
            with Path(log).open("a") as file:
                file.write(f"{self._trace} {len(contenders)}\n")
            time.sleep(0.1)
        others = int(os.environ.get("OTHER_PROCESSES", 0))
        times = [self._time(each, final=len(contenders) != 2) for each in contenders]
        return [Timing(self._samples(us, pace.rounds), [1755], [690.0], ["power_cap"], others) for us in times]

    def joules(self, contender):
        return 0.07

    def read_gb_per_s(self, pace):
        return 3000.0

    def matrix_tflops(self, pace):
        return 800.0
