"""Runs a qualification's steps in order, keeps to its time, and leaves its archive however it ends."""

import platform
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import fmhatune
from fmhatune.build.provider import open_provider
from fmhatune.catalog.families import ARCHS
from fmhatune.catalog.space import Narrowing
from fmhatune.devices.gpu import Gpu
from fmhatune.devices.pool import Pool
from fmhatune.errors import UsageError
from fmhatune.host import machine
from fmhatune.qualify.knob_values import KnobValues
from fmhatune.qualify.model_check import ModelCheck
from fmhatune.qualify.problems import GRID, HEADLINE, ONE_FOR_EACH_SPEC, UNMASKED
from fmhatune.qualify.shortlist import ShortlistCompiler
from fmhatune.qualify.steps import Steps, Turn
from fmhatune.qualify.workspace import Workspace
from fmhatune.workers.threads import in_background

_PACKAGES = ("torch", "nvidia-cutlass-dsl", "flash-attn-4", "nvidia-cudnn-cu13", "apache-tvm-ffi", "optuna")
_MOST_JOBS = 64
_EXPORT_SHARE = 0.6  # of the closing time. The grid's export takes several seconds.
_SHORTEST_SECONDS = 10
# SQLite gives up the GIL for each row. At Python's own interval, a thread that computes would stall every reader.
_SWITCH_SECONDS = 0.0005
_SHORTEST_STEP_SECONDS = 30  # A step's share is never less, since a card takes seconds to start.


@dataclass(frozen=True)
class QualifyOptions:
    """`seconds` count from `started`, a reading of `time.monotonic`. `trials` is the most for a cell of the grid."""

    out: Path
    seconds: float
    started: float
    trials: int = 256
    arch: str = "auto"
    devices: str = "all"
    bundle: Path | None = None
    narrowing: Narrowing = field(default_factory=dict)
    jobs: int | None = None
    patience_seconds: float | None = None

    @property
    def closing_seconds(self) -> float:
        """The time that is kept back for stopping the work and writing the archive."""
        return min(max(self.seconds / 15, 20), 60, self.seconds / 2)


class _Step(NamedTuple):
    name: str
    share: float  # of the whole time, at most
    work: Callable[[Turn], None]
    needs_a_card: bool = True  # If not, the next steps start beside it.


def _agenda(steps: Steps, model_check: ModelCheck, trials: int) -> list[_Step]:
    """The steps, most valuable first. Those up to the grid's first race answer every question once."""
    headline, first, per_path = min(trials, 64), min(trials, 32), min(trials, 12)
    return [
        _Step("each knob value", 0.3, steps.knob_values),
        _Step("hd 64 at 4k beside the peers", 0.15, partial(steps.beside_the_peers, problems=[HEADLINE])),
        _Step("a search of hd 64 at 4k", 0.1, partial(steps.search, problems=[HEADLINE], trials=headline)),
        _Step("the path of P", 0.35, partial(steps.p_path, problems=UNMASKED, trials=per_path, pairs=2)),
        _Step("the timing model against the card", 1, model_check.run, needs_a_card=False),
        _Step("a small packed O", 0.08, steps.packed),
        _Step("the grid beside the peers", 1, partial(steps.beside_the_peers, problems=GRID)),
        _Step("a short search of the grid", 1, partial(steps.search, problems=GRID, trials=first)),
        _Step("the path of P again", 0.25, partial(steps.p_path, problems=ONE_FOR_EACH_SPEC, trials=first, pairs=6)),
        _Step("a long search of the grid", 1, partial(steps.search, problems=GRID, trials=trials)),
    ]


def _cards(options: QualifyOptions, say: Callable[[str], None]) -> list[machine.Card]:
    """The chosen cards of the commonest model. Results from different models cannot be ranked together."""
    archs = ARCHS if options.arch == "auto" else [machine.resolve_arch(options.arch)]
    cards = [card for card in (machine.chosen_cards(options.devices) if machine.cards() else []) if card.arch in archs]
    if not cards:
        advice = "see `tune doctor`, or compile its kernels beforehand with --build"
        raise UsageError(f"qualifying needs a GPU of arch {' or '.join(archs)}, and there is none: {advice}")
    models = [card.model for card in cards]
    commonest = max(models, key=models.count)
    if others := sorted({card.name for card in cards if card.model != commonest}):
        say(f"note: only the {commonest[0]} is qualified: run again with --devices for the {' and '.join(others)}")
    return [card for card in cards if card.model == commonest]


@contextmanager
def _handling(handler: Any, *signals: signal.Signals) -> Iterator[None]:
    """Gives the signals another handler for a while. One that is being ignored, as under nohup, stays so."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    heeded = [each for each in signals if in_main_thread and signal.getsignal(each) != signal.SIG_IGN]
    earlier = {each: signal.signal(each, handler) for each in heeded}
    try:
        yield
    finally:
        for each, earlier_handler in earlier.items():
            signal.signal(each, earlier_handler)


class _Qualification:
    """One run of the command. It takes the steps from the main thread, which does nothing that can block."""

    def __init__(
        self, options: QualifyOptions, builder: Turn, gpus: list[Gpu], values: KnobValues, say: Callable[[str], None]
    ) -> None:
        self._options, self._builder, self._gpus, self._say = options, builder, gpus, say
        self._workspace = Workspace(options.out, builder.provider, builder.study(HEADLINE))
        self._steps = Steps(builder, self._workspace, values, say)
        self._model_check = ModelCheck(self._workspace)
        self._started_at = datetime.now(UTC).isoformat(timespec="milliseconds")
        self._closing = False
        self._done: list[dict[str, Any]] = []

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - self._options.started

    def _record(self, ending: str) -> None:
        failures = self._builder.pool.failures
        packages = {name: machine.installed(name) for name in _PACKAGES}
        run = {
            "ending": ending,
            "allowed_seconds": self._options.seconds,
            "seconds": round(self._elapsed, 1),
            "versions": {"fmhatune": fmhatune.__version__, "python": platform.python_version(), **packages},
            "cpu": platform.machine(),
            "cores": machine.cores(),
            "from_bundle": self._options.bundle is not None,
            "cards": [
                {"sm_count": gpu.card.sm_count, "memory_bytes": gpu.card.memory_bytes, "error": failures.get(gpu)}
                for gpu in self._gpus
            ],
            "unusable": machine.unusable(),
            "steps": self._done,
        }
        self._workspace.journal.record("runs", self._started_at, run)

    def _take(self, step: _Step) -> None:
        builder, began = self._builder, time.monotonic()
        seconds = min(max(step.share * self._options.seconds, _SHORTEST_STEP_SECONDS), builder.seconds_left)
        turn = Turn(builder.provider, builder.pool, began + seconds)
        self._say(f"[{self._elapsed:.0f} s] {step.name}")
        entry: dict[str, Any] = {"name": step.name, "state": "cut short", "errors": turn.errors, "seconds": None}
        self._done.append(entry)
        try:
            step.work(turn)
            entry["state"] = "done" if turn.complete else "cut short"
        finally:
            turn.stop()
            entry["seconds"] = round(time.monotonic() - began, 1)
        for error in () if self._closing else turn.errors:  # Ending the workers causes errors of its own.
            self._say(f"warning: {error}")

    def _take_steps(self) -> str:
        """Takes the steps, and says how the run ended."""
        pool, checkpoint, beside = self._builder.pool, None, []
        pool.warm_up(HEADLINE)
        in_background(self._steps.build_ahead)
        for step in _agenda(self._steps, self._model_check, self._options.trials):
            if not (pool.size and self._builder.seconds_left):
                self._done.append({"name": step.name, "state": "not reached", "errors": [], "seconds": 0.0})
                continue
            if not step.needs_a_card:
                beside.append(in_background(self._take, step))
                continue
            self._take(step)
            self._record("still running")
            if checkpoint is None or checkpoint.done():
                checkpoint = in_background(self._workspace.checkpoint)
        wait(beside, self._builder.seconds_left)
        if not pool.size:
            return "no card left"
        return "finished" if all(step["state"] == "done" for step in self._done) else "out of time"

    def _close(self, ending: str) -> dict[str, Any]:
        """Ends the workers and writes the archive. A card that hangs as it is closed holds up neither."""
        self._closing = True
        self._builder.stop()
        self._record(ending)
        closers = [
            in_background(part.close) for part in (self._builder.pool, self._builder.provider, self._model_check)
        ]
        content = self._workspace.seal(self._options.closing_seconds * _EXPORT_SHARE)
        wait(closers, min((self._options.seconds - self._elapsed) / 4, self._options.closing_seconds))
        return content

    def run(self) -> dict[str, Any]:
        ending, usual_switch_seconds = "interrupted", sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_SECONDS)
        try:
            with _handling(signal.default_int_handler, signal.SIGHUP):
                ending = self._take_steps()
        finally:
            with _handling(signal.SIG_IGN, signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                content = self._close(ending)
            sys.setswitchinterval(usual_switch_seconds)
        return content


def qualify(options: QualifyOptions, say: Callable[[str], None]) -> dict[str, Any]:
    """Qualifies this machine's cards, writes the archive and gives its journal. `say` takes a line of progress."""
    if options.seconds < _SHORTEST_SECONDS:
        raise UsageError(f"--time must be at least {_SHORTEST_SECONDS}s")
    cards = _cards(options, say)
    with ExitStack() as unless_it_starts:
        provider = (
            open_provider(options.bundle)
            if options.bundle
            else ShortlistCompiler(options.jobs or min(machine.cores(), _MOST_JOBS))
        )
        unless_it_starts.enter_context(closing(provider))
        values = KnobValues(provider, provider.resolve_arch(cards[0].arch), HEADLINE.spec, options.narrowing)
        gpus = [unless_it_starts.enter_context(closing(Gpu(card, options.patience_seconds))) for card in cards]
        builder = Turn(provider, Pool(gpus), options.started + options.seconds - options.closing_seconds)
        qualification = _Qualification(options, builder, gpus, values, say)
        unless_it_starts.pop_all()
    say(f"qualifying {len(cards)} x {cards[0].name} ({cards[0].arch}) for at most {options.seconds:.0f} s")
    return qualification.run()
