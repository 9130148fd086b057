"""Finds the path through the SASS that goes with a warp's path through the PTX.

The emulator runs PTX, but the GPU runs what ptxas made of it: reordered, fused, unrolled and with spills. A warp's
trace is cut into stretches at its waits. Each stretch is matched with the path through the SASS that has the same
events in the same order and the most similar work, and the Viterbi algorithm joins those paths end to end.
"""

import heapq
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from fmhatune.emulator.clock.flow import Flow
from fmhatune.emulator.clock.landmarks import Event, Work, ends_stretch, event_of, work_of
from fmhatune.emulator.clock.sass import Op
from fmhatune.errors import UsageError

# Costs are in instructions of work that one path has and the other lacks.
_MISSED_EVENT = 300.0
# Of two paths that are otherwise alike, the shorter is taken. One `selp` that ptxas has turned into a predicate must
# not buy a detour through an outer loop.
_PER_INSTRUCTION = 0.02
_GLOBAL_WORD = 8  # ptxas folds much arithmetic away, but no path that has other global accesses can be the right one.
_MARGIN = 250.0  # A path that costs this much more than the best is given up.
_OPEN_MARGIN = 4.0  # Likewise where a stretch may end anywhere, and so has many ends.
_KEPT_BY_PTXAS = (Work.SHUFFLE, Work.SHARED_WORD, Work.GLOBAL_WORD, Work.TENSOR_WORD, Work.WARP_MMA, Work.SETUP)
_BEAM = 48
_CEILINGS = (280.0, math.inf)  # Dearer routes are sought only where a stretch has no cheap one.
_MOST_ARRIVALS = 8  # Paths that are followed on from one place, for each round of a loop.
_EXITED = -1

Amounts = tuple[int, ...]  # Of each kind of work.


class Stretch(NamedTuple):
    """The PTX blocks and events between two waits. One that was cut short is `open`: it may end anywhere."""

    blocks: tuple[int, ...]
    events: tuple[int, ...]
    open: bool


class Leg(NamedTuple):
    """SASS that runs straight through. Its last instruction stands for the PTX `event`, if there is one.

    A leg with no instructions is an event for which the SASS has no counterpart.
    """

    ops: range
    event: int | None = None


@dataclass(frozen=True, eq=False)
class Route:
    """A stretch's way through the SASS. `end` is where the next starts."""

    stretch: Stretch
    legs: tuple[Leg, ...]
    end: int
    cost: float


class _Piece(NamedTuple):
    """The instructions from some place to the next branch or event, and where they may go on."""

    ops: range
    work: Amounts
    event: Event | None
    following: tuple[int, ...]


class _State(NamedTuple):
    place: int
    events_met: int
    work: Amounts
    penalty: float
    trail: tuple["_State", Leg] | None


def _amounts(work: Counter[Work]) -> Amounts:
    return tuple(work[kind] * (_GLOBAL_WORD if kind is Work.GLOBAL_WORD else 1) for kind in Work)


class Matcher:
    def __init__(self, flow: Flow, ops: Sequence[Op]) -> None:
        self._flow, self._ops = flow, ops
        self._piece = cache(self._find_piece)
        self._routes = cache(self._find_routes)
        self._block_work = cache(flow.work)
        self._wanted = cache(self._find_wanted)
        self._advance = cache(self._advance_beam)

    def _poll_passed(self, branch: int) -> bool | None:
        """Whether a branch on a poll's result is taken when the poll passes. None for any other branch."""
        guard = self._ops[branch].guard or ""
        predicate = guard.lstrip("!")
        for op in reversed(self._ops[max(branch - 32, 0) : branch]):
            if op.targets or re.search(rf"\b{predicate}\b", op.operands):
                is_its_poll = event_of(op.opcode) is Event.POLL and op.operands.startswith(predicate)
                return not guard.startswith("!") if is_its_poll else None
        return None

    def _following(self, place: int) -> tuple[int, ...]:
        op = self._ops[place]
        if op.opcode.startswith(("EXIT", "BPT", "RET")):
            ways = (_EXITED,) if op.opcode == "EXIT" else ()
            return ways + (place + 1,) * (op.guard is not None)
        if not op.targets:
            return (place + 1,)
        if op.guard and (taken := self._poll_passed(place)) is not None:
            return op.targets if taken else (place + 1,)
        conditional = op.guard is not None or (op.opcode.startswith("BRA") and "," in op.operands)
        return op.targets + (place + 1,) * (conditional or ".ANY" in op.opcode)

    def _find_piece(self, start: int) -> _Piece:
        work: Counter[Work] = Counter()
        for place in range(start, len(self._ops)):
            op = self._ops[place]
            if found := work_of(op.opcode):
                work[found[0]] += found[1]
            event, following = event_of(op.opcode), self._following(place)
            if event is not None or following != (place + 1,):
                return _Piece(range(start, place + 1), _amounts(work), event, following)
        return _Piece(range(start, len(self._ops)), _amounts(work), None, ())

    def _work_of(self, visits: Iterable[tuple[int, int]]) -> Counter[Work]:
        work: Counter[Work] = Counter()
        for block, count in visits:
            work.update({kind: amount * count for kind, amount in self._block_work(block).items()})
        return work

    def _find_wanted(self, stretch: Stretch) -> tuple[Amounts, tuple[Work, ...]]:
        """A stretch's amounts of the kinds of work that count for it, and those kinds.

        The rounds of a loop are told by its accesses, if it has any, since ptxas keeps their number. It rewrites
        integer arithmetic beyond recognition, so that counts only for a loop of nothing else.
        """
        visits = Counter(stretch.blocks).items()
        work, in_loops = self._work_of(visits), self._work_of(visit for visit in visits if visit[1] > 1)
        kinds: tuple[Work, ...] = tuple(kind for kind in Work if kind is not Work.INTEGER)
        if 2 * in_loops.total() > work.total() and len(set(stretch.events)) == len(stretch.events):
            if any(in_loops[kind] for kind in _KEPT_BY_PTXAS):
                kinds = _KEPT_BY_PTXAS
            elif set(in_loops) == {Work.INTEGER}:
                kinds = tuple(Work)
        amounts = _amounts(work)
        return tuple(amounts[kind] for kind in kinds), kinds

    def _moves(self, state: _State, events: Sequence[int], kinds: Sequence[Work]) -> list[_State]:
        """The states one piece on: with its event matched or passed over, or with the PTX's next event dropped."""
        moves = []
        met = state.events_met
        wanted = event_of(self._flow.code[events[met]].opcode) if met < len(events) else None
        piece = self._piece(state.place) if state.place != _EXITED else None
        if wanted is not None and (piece is None or piece.event not in (None, wanted)):
            trail = (state, Leg(range(0), events[met]))
            moves.append(_State(state.place, met + 1, state.work, state.penalty + _MISSED_EVENT, trail))
        if piece is None:
            return moves
        work = tuple([have + piece.work[kind] for have, kind in zip(state.work, kinds, strict=True)])
        penalty = state.penalty + _PER_INSTRUCTION * len(piece.ops)
        optional = piece.event is None or self._ops[piece.ops[-1]].guard is not None
        for place in piece.following:
            if piece.event is not None and piece.event is wanted:
                moves.append(_State(place, met + 1, work, penalty, (state, Leg(piece.ops, events[met]))))
            moves.append(_State(place, met, work, penalty + _MISSED_EVENT * (not optional), (state, Leg(piece.ops))))
        return moves

    def _find_routes(self, stretch: Stretch, start: int, ceiling: float) -> list[Route]:
        """The cheapest route to each place where the stretch may end. It is A*: surplus work can only grow."""
        wanted, kinds = self._wanted(stretch)
        events = stretch.events
        at_wait = bool(events) and ends_stretch(self._flow.code[events[-1]].opcode)
        margin = _OPEN_MARGIN if stretch.open else _MARGIN
        order = itertools.count()
        queue = [(0.0, next(order), _State(start, 0, (0,) * len(kinds), 0.0, None))]
        seen: set[tuple[int, int, Amounts]] = set()
        arrivals: Counter[tuple[int, int, int]] = Counter()
        global_words = kinds.index(Work.GLOBAL_WORD)
        most_arrivals = _MOST_ARRIVALS * max(Counter(stretch.blocks).values(), default=1)
        ends: dict[int, tuple[float, _State]] = {}
        best, most_states = math.inf, 4000 + 50 * (len(stretch.blocks) + len(events))
        while queue and queue[0][0] <= min(best + margin, ceiling) and (len(seen) < most_states or not ends):
            state = heapq.heappop(queue)[2]
            # A path that has skipped a loop of loads comes first, and must not crowd out the one that has run it.
            arrival = (state.place, state.events_met, state.work[global_words])
            if state[:3] in seen or arrivals[arrival] == most_arrivals:
                continue
            seen.add(state[:3])
            arrivals[arrival] += 1
            all_met = state.events_met == len(events)
            if all_met and (at_wait or stretch.open or state.place == _EXITED):
                cost = state.penalty + sum(abs(have - want) for have, want in zip(state.work, wanted, strict=True))
                if state.place not in ends or cost < ends[state.place][0]:
                    ends[state.place], best = (cost, state), min(best, cost)
                if at_wait:
                    continue
            for move in self._moves(state, events, kinds):
                surplus = sum(have - want for have, want in zip(move.work, wanted, strict=True) if have > want)
                heapq.heappush(queue, (move.penalty + surplus, next(order), move))
        cheapest = sorted(ends.values(), key=lambda end: end[0])[:_BEAM]
        return [Route(stretch, _legs(state), state.place, cost) for cost, state in cheapest if cost <= best + margin]

    def _advance_beam(
        self, beam: tuple[tuple[int, int], ...], stretch: Stretch
    ) -> tuple[tuple[tuple[int, int], ...], dict[int, tuple[int, Route]]]:
        """A beam has places, each with its cost above the best. Also gives how each new place was reached."""
        reached: dict[int, tuple[float, int, Route]] = {}
        for ceiling in _CEILINGS:
            for start, behind in beam:
                for route in self._routes(stretch, start, ceiling):
                    if route.end not in reached or behind + route.cost < reached[route.end][0]:
                        reached[route.end] = (behind + route.cost, start, route)
            if any(route.cost <= ceiling for _, _, route in reached.values()):
                break
        if not reached:
            line = self._flow.code[self._flow.starts[stretch.blocks[0]]].line if stretch.blocks else 0
            raise UsageError(f"the timing model finds no way through the SASS for the PTX from line {line} on")
        ranked = sorted(reached.items(), key=lambda item: item[1][0])[:_BEAM]
        least = ranked[0][1][0]
        kept = tuple((end, round(cost - least)) for end, (cost, _, _) in ranked if cost <= least + _MARGIN)
        return kept, {end: (start, route) for end, (_, start, route) in ranked}

    def match(self, stretches: Sequence[Stretch]) -> list[Route]:
        """A route for each of a warp's stretches."""
        beam: tuple[tuple[int, int], ...] = ((0, 0),)
        history = []
        for stretch in stretches:
            beam, origins = self._advance(beam, stretch)
            history.append(origins)
        place, routes = beam[0][0], []
        for origins in reversed(history):
            place, route = origins[place]
            routes.append(route)
        return routes[::-1]


def _legs(state: _State) -> tuple[Leg, ...]:
    legs = []
    while state.trail:
        state, leg = state.trail
        legs.append(leg)
    return tuple(reversed(legs))
