"""The basic blocks of a kernel's PTX, and the edited programs that the timing model runs in the emulator."""

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from functools import cache, cached_property
from itertools import pairwise

from fmhatune.emulator.clock.landmarks import Event, Work, ends_stretch, event_of, work_of
from fmhatune.emulator.trace import Edit, Instruction, Treatment

_ENDS = r"(ret|exit|trap)\b"
_MOVES = r"mov|cvta|ld\.param|$"
_LOADS = r"(ld|ldu|atom)\.(?!param)"
_SHARED_LOADS = r"(ld|atom)\.(?!.*(param|global|local))|bar(rier)?\.(cta\.)?red"
_STORES = r"(st|red|atom)\."
_FLOATS = r"(?!mov|selp|ld|st|shfl).*\.(b?f16|f32|e4m3|e5m2)"
_MATRICES = r"wgmma\.mma|mma\.|tcgen05\.ld|ldmatrix"
_FLAGS = r"ld\.(?!.*shared).*(acquire|relaxed|volatile)"  # What another CTA writes, which may not be among those run.
_MEMORY = r"(ld|st|atom|red)\.(?!param)|(ld|st)matrix|cp\.async\.c[ag]"
_SYNCHRONISES = r"mbarrier|bar|cp\.async\.(bulk|mbarrier)|tcgen05\.commit|clusterlaunchcontrol\.try|(st|red)\.async"
_HAS_EFFECT = r"atom|bar|mbarrier|wgmma|tcgen05|shfl|ld\..*(acquire|relaxed|volatile)"
_COUNTS = r"atom\..*global.*\.(add|inc)\.[su]"
_CANCELLED = r"clusterlaunchcontrol\.query"


@cache
def _is(pattern: str, opcode: str) -> bool:
    return re.match(pattern, opcode) is not None


class Flow:
    """A block ends at a branch or a wait."""

    def __init__(self, code: list[Instruction]) -> None:
        self.code = code
        starts = {0}
        self._writers: dict[int, list[int]] = defaultdict(list)
        self._readers: dict[int, list[int]] = defaultdict(list)
        for place, instruction in enumerate(code):
            if instruction.targets or _is(_ENDS, instruction.opcode) or ends_stretch(instruction.opcode):
                starts.update((place + 1, *instruction.targets))
            for slot in instruction.writes:
                self._writers[slot].append(place)
            for slot in instruction.reads:
                self._readers[slot].append(place)
        self.starts = sorted(starts - {len(code)})
        self.blocks = [range(first, end) for first, end in pairwise([*self.starts, len(code)])]

    def _places(self, pattern: str) -> list[int]:
        return [place for place, instruction in enumerate(self.code) if _is(pattern, instruction.opcode)]

    @cached_property
    def sizes(self) -> list[int]:
        """Each block's instructions, less the moves, which ptxas mostly removes."""
        return [1 + sum(not _is(_MOVES, self.code[place].opcode) for place in block) for block in self.blocks]

    @cached_property
    def takes_over_clusters(self) -> bool:
        """Whether the kernel uses cluster launch control."""
        return bool(self._places(_CANCELLED))

    @cached_property
    def lets_next_start(self) -> bool:
        """Whether a programmatic launch after it may start before it ends."""
        return bool(self._places(r"griddepcontrol\.launch_dependents"))

    @cached_property
    def stores(self) -> list[int]:
        """The instructions that may write global memory."""
        return self._places(rf"{_STORES}|cp\.(reduce\.)?async\.bulk.*\.bulk_group")

    @cached_property
    def counts_arrivals(self) -> bool:
        """Whether it reads a counter in global memory as it raises it, as a CTA does to learn that it is the last."""
        return bool(self._places(_COUNTS))

    @cached_property
    def draws_tickets(self) -> bool:
        """Whether it loads from where a counter in global memory says. A few CTAs run alone would take all the work."""
        tickets = self._downstream(self._places(_COUNTS))
        return any(_is(r"ld\..*global|cp\.async", self.code[place].opcode) for place in tickets)

    def _is_fused(self, product: Instruction) -> bool:
        """Whether ptxas folds a multiplication into the additions that use it."""
        if ".rn" in product.opcode:
            return False
        readers = [self.code[place].opcode for place in self._readers[product.writes[0]]]
        return bool(readers) and all(_is(r"(add|sub)\.(?!rn)", opcode) for opcode in readers)

    @cached_property
    def _live(self) -> set[int]:
        """The instructions that ptxas cannot remove as dead."""
        effects = [place for place, each in enumerate(self.code) if not each.writes or _is(_HAS_EFFECT, each.opcode)]
        return self._upstream(effects, set())

    def work(self, block: int) -> Counter[Work]:
        work: Counter[Work] = Counter()
        for place in self._live.intersection(self.blocks[block]):
            instruction = self.code[place]
            if found := work_of(instruction.opcode):
                kind, amount = found
                if kind is Work.EXTREME and len(instruction.reads) == 3:
                    amount = 2
                if kind is not Work.MULTIPLY or not self._is_fused(instruction):
                    work[kind] += amount
        return work

    def _successors(self, block: range) -> tuple[int, ...]:
        """The places at which a warp may go on after a block."""
        last = self.code[block[-1]]
        leaves = bool(last.targets) or _is(_ENDS, last.opcode)
        return (*last.targets, *[block.stop] * (last.guard is not None or not leaves))

    @cached_property
    def _later_blocks(self) -> list[set[int]]:
        """For each block, the starts of all that may run after it."""
        successors = {block.start: self._successors(block) for block in self.blocks}
        later = []
        for start in self.starts:
            reached, waiting = set[int](), [start]
            while waiting:
                new = set(successors.get(waiting.pop(), ())) - reached
                reached |= new
                waiting += new
            later.append(reached)
        return later

    @cached_property
    def _block_of(self) -> list[int]:
        return [number for number, block in enumerate(self.blocks) for _ in block]

    def _may_follow(self, later: int, place: int) -> bool:
        block, other = self._block_of[place], self._block_of[later]
        return (block == other and later > place) or self.starts[other] in self._later_blocks[block]

    def _downstream(self, places: Iterable[int]) -> set[int]:
        """These instructions, and all that use what they compute.

        Order counts, since the compiler may copy a loop counter's first zero from a register that later accumulates.
        """
        reached = set(places)
        waiting = list(reached)
        while waiting:
            place = waiting.pop()
            readers = {reader for slot in self.code[place].writes for reader in self._readers[slot]} - reached
            users = [reader for reader in readers if self._may_follow(reader, place)]
            reached.update(users)
            waiting += users
        return reached

    def _upstream(self, places: Iterable[int], opaque: set[int]) -> set[int]:
        """These instructions and all that they need. What an `opaque` one reads is not needed."""
        reached = set(places)
        waiting = list(reached)
        slots: set[int] = set()
        while waiting:
            place = waiting.pop()
            instruction = self.code[place]
            for slot in () if place in opaque else (*instruction.reads, instruction.guard):
                if slot not in slots and slot is not None:
                    slots.add(slot)
                    waiting += [writer for writer in self._writers[slot] if writer not in reached]
                    reached.update(self._writers[slot])
        return reached

    @cached_property
    def _data(self) -> set[int]:
        """The instructions that work on an MMA's result, or in floating point on what was loaded."""
        loaded = self._downstream(self._places(_LOADS))
        floats = [place for place in loaded if _is(_FLOATS, self.code[place].opcode)]
        return self._downstream([*floats, *self._places(_MATRICES)])

    @cached_property
    def _to_exit(self) -> dict[int, int]:
        """The fewest instructions from the start of each block to the kernel's end. A trap is no end."""
        before: dict[int, list[range]] = defaultdict(list)
        queue = []
        for block in self.blocks:
            for following in self._successors(block):
                before[following].append(block)
            if _is(r"ret|exit", self.code[block[-1]].opcode):
                queue.append((len(block), block.start))
        heapq.heapify(queue)
        distances: dict[int, int] = {}
        while queue:
            distance, start = heapq.heappop(queue)
            if start not in distances:
                distances[start] = distance
                for block in before[start]:
                    heapq.heappush(queue, (distance + len(block), block.start))
        return distances

    def _short_cuts(self, unknown: set[int], seen: Container[int] = ()) -> dict[int, Treatment]:
        """Sends each branch on a value of the `unknown` instructions the shorter way to the kernel's end.

        If only one of its ways starts at a place that a real run has `seen`, it takes that one.
        """
        slots = {slot for place in unknown for slot in self.code[place].writes}
        far = len(self.code) + 1
        choices = {}
        for block in self.blocks:
            branch = self.code[block[-1]]
            if branch.guard in slots and (branch.targets or _is(_ENDS, branch.opcode)):
                taken = self._to_exit.get(branch.targets[0], far) if branch.targets else far
                jumps = taken < self._to_exit.get(block.stop, far)
                if branch.targets and (branch.targets[0] in seen) != (block.stop in seen):
                    jumps = branch.targets[0] in seen
                choices[block[-1]] = Treatment.JUMP if jumps else Treatment.DROP
        return choices

    @cached_property
    def _flagged(self) -> set[int]:
        return self._downstream(self._places(_FLAGS)) - self._data

    @cached_property
    def for_trace(self) -> Edit:
        """The whole program, with its events recorded. It does not wait for other clusters."""
        treatments = [_traced(instruction.opcode) for instruction in self.code]
        for place, treatment in self._short_cuts(self._flagged).items():
            treatments[place] = treatment
        return Edit(treatments, self.starts)

    def for_survey(self, seen: Container[int] = ()) -> tuple[Edit, bool]:
        """Only what decides the branches, and whether one warp can run that alone.

        It cannot if it learns its work from another warp. The barriers, and stores of what is not data, then stay too.
        """
        choices = self._short_cuts(self._data | self._flagged, seen)
        branches = [block[-1] for block in self.blocks if self.code[block[-1]].targets] + self._places(_ENDS)
        constants = dict.fromkeys(self._places(_CANCELLED), Treatment.ZEROS)
        polls = {place: Treatment.ONES for place, each in enumerate(self.code) if event_of(each.opcode) is Event.POLL}
        kept = self._upstream(branches, {*choices, *constants, *polls})
        alone = not any(_is(_SHARED_LOADS, self.code[place].opcode) for place in kept)
        if alone:
            constants |= polls
            stores = [place for place in self._places(r"st\.local") if place not in self._data]
        else:
            stores = [place for place in self._places(_STORES) if place not in self._data]
            stores += self._places(_SYNCHRONISES)
        kept = self._upstream([*branches, *stores], {*choices, *constants})
        special = dict.fromkeys(polls, Treatment.POLL) | constants | choices
        treatments = [Treatment.DROP] * len(self.code)
        for place in kept:
            treatments[place] = special.get(place, Treatment.KEEP)
        return Edit(treatments, self.starts), alone


@cache
def _traced(opcode: str) -> Treatment:
    event = event_of(opcode)
    if event is not None:
        return Treatment.POLL if event is Event.POLL else Treatment.EVENT
    return Treatment.MEASURE if _is(_MEMORY, opcode) else Treatment.KEEP
