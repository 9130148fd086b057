"""Turns routes through the SASS into the simulator's steps: what each instruction takes of each unit."""

import re
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fmhatune.emulator.clock.flow import Flow
from fmhatune.emulator.clock.landmarks import Event, Work, event_of, words_of, work_of
from fmhatune.emulator.clock.machines import Machine
from fmhatune.emulator.clock.matching import Route
from fmhatune.emulator.clock.sass import Op
from fmhatune.emulator.clock.simulator import Action, Step, Unit

_PASS_BYTES = 128  # What shared memory delivers in a cycle, and a warp's register holds.
_MMA_ROW_BYTES = 32  # Of an operand along K, whatever its type.
_ROW_PASSES = _MMA_ROW_BYTES / _PASS_BYTES

# The pipe and its interval. Whatever has no entry here or in `_fields` goes to the ALU.
_PIPES = (
    (r"F(FMA|ADD|MUL)2|H(FMA|ADD|MUL)2|D(FMA|ADD|MUL)", Unit.FMA, 2),
    (r"IMAD\.(WIDE|HI)", Unit.FMA, 2),
    (r"F(FMA|ADD|MUL)|IMAD|VIADD\b", Unit.FMA, 1),  # An integer takes one half of the pipe for two cycles.
    (r"U|R2UR|VOTEU", Unit.UNIFORM, 1),
    (r"", Unit.ALU, 2),
)
_NO_PIPE = r"NOP|BRA|BRX|BSSY|BSYNC|EXIT|CALL|RET|WARPSYNC|WARPGROUP|NANOSLEEP|CCTL|ERRBAR|CGAERRBAR|YIELD|BPT"
_SPECIAL = r"MUFU|[FI]2[FI]\b|POPC|FLO|BREV"
_LOOKUPS = r"LDCU?\b|S2U?R|SYNCS|USETMAXREG|REDUX|MATCH|UTC|UTMA"
_REGISTER = re.compile(r"(?<![\w\[])R(\d+)((?:\.\w+)*)")


class Traffic(NamedTuple):
    """Where a launch's loads are served. The first three are for each of its buffers, after a place for none."""

    dram_share: NDArray[np.float64]  # Of the bytes that are loaded from it.
    l1_share: NDArray[np.float64]  # Of those that may be cached there.
    latency: NDArray[np.float64]  # Of the rest.
    spill_misses: float  # The share of a thread's stack that L1 has no room for.


@lru_cache(maxsize=8)
def _sources(operands: str) -> list[tuple[int, str]]:
    return [(int(number), suffixes) for number, suffixes in _REGISTER.findall(operands.partition(",")[2])]


def _bank_reads(op: Op, before: Sequence[Op]) -> tuple[int, int]:
    """From the even and the odd registers. An operand that was just marked for reuse is not read again."""
    kept = {number for other in before for number, suffixes in _sources(other.operands) if "reuse" in suffixes}
    registers = set()
    for number, suffixes in _sources(op.operands):
        if number not in kept:
            registers |= {number, number + 1} if "x2" in suffixes else {number}
    odd = sum(number % 2 for number in registers)
    return len(registers) - odd, odd


def _way(opcode: str) -> str:
    """Whether an access in PTX or in SASS is a "load", a "store", or a "copy" from global to shared memory."""
    if opcode.startswith(("cp.async", "LDGSTS")):
        return "copy"
    return "store" if opcode.lower().startswith(("st", "red")) else "load"


def _shape(descriptor: int) -> tuple[int, int]:
    """M and N, from the instruction descriptor of a tcgen05.mma."""
    return (descriptor >> 24 & 31) * 16, (descriptor >> 17 & 63) * 8


class Coster:
    """`totals` has the work of each PTX instruction in the emulator's run, which tells what the SASS does not."""

    def __init__(
        self, machine: Machine, flow: Flow, ops: Sequence[Op], totals: NDArray[np.void], traffic: Traffic
    ) -> None:
        self._machine, self._flow, self._ops, self._totals, self._traffic = machine, flow, ops, totals, traffic
        self._step = cache(self._make_step)
        self._by_opcode = cache(self._fields)

    def _fields(self, opcode: str) -> dict[str, Any]:
        """What an instruction's opcode says of its step."""
        machine, words = self._machine, words_of(opcode)
        if re.match(_SPECIAL, opcode):
            interval = machine.exp_interval if opcode.startswith("MUFU.EX2") else 8
            return {"pipe": Unit.EXP, "busy": interval, "latency": machine.special_latency}
        if shape := re.match(r"[HIQ]MMA\.168(\d+)", opcode):
            return {"pipe": Unit.TENSOR, "busy": machine.warp_mma_interval * min(int(shape[1]) / 16, 1)}
        if opcode.startswith(("LDTM", "STTM")):
            cycles = words / 2 * (4 if "dp256" in opcode else 2 if "dp" in opcode else 1)
            base = machine.tmem_load_latency if opcode.startswith("LD") else machine.tmem_store_latency
            return {"pipe": Unit.TMEM, "busy": cycles, "latency": base + cycles}
        if opcode.startswith("FENCE.VIEW.ASYNC.T"):  # It follows the warp's stores through that pipe.
            return {"pipe": Unit.TMEM, "latency": machine.tmem_store_latency}
        if re.match(r"(LD|ST)SM?\b|SHFL|ATOMS|MOVM", opcode):
            return {"action": Action.SHARED, "passes": words, "latency": machine.shared_latency}
        if re.match(r"(LD|ST)L\b", opcode):
            missed = self._traffic.spill_misses
            latency = machine.l1_latency + missed * (machine.l2_latency - machine.l1_latency)
            size = missed * words * _PASS_BYTES
            action = Action.LOAD if opcode.startswith("LD") else Action.STORE
            return {"action": action, "passes": words, "latency": latency, "port_bytes": size, "l2_bytes": size}
        if re.match(r"(LD|ST|ATOM|RED)G?\b|LDGSTS", opcode):
            action = Action.COPY_IN if "STS" in opcode else Action.STORE if opcode[0] in "SR" else Action.LOAD
            return {"action": action, "passes": words, "latency": machine.l1_latency}
        if opcode.startswith(("LDGDEPBAR", "UTMACMDFLUSH")):
            return {"action": Action.COMMIT_COPIES}
        if opcode.startswith("MEMBAR"):
            return {"action": Action.FENCE, "latency": machine.cta_fence if "CTA" in opcode else machine.device_fence}
        if opcode.startswith("FENCE"):
            return {"latency": machine.cta_fence}
        if re.match(_LOOKUPS, opcode):
            return {"latency": machine.constant_latency}
        if re.match(_NO_PIPE, opcode) or event_of(opcode) is not None:
            return {}
        pipe, interval = next((pipe, interval) for pattern, pipe, interval in _PIPES if re.match(pattern, opcode))
        return {"pipe": pipe, "busy": interval, "latency": machine.special_latency}

    def _mma(self, cycles: float, a_passes: float, passes: float) -> dict[str, Any]:
        """A is read before the first column is computed, or in the time that the MMA waits for shared memory."""
        machine = self._machine
        a_first = max(machine.mma_operand_latency * a_passes - max(passes - cycles, 0), 0)
        return {"busy": cycles, "passes": passes, "latency": machine.mma_latency + a_first}

    def _warpgroup_mma(self, op: Op) -> dict[str, Any]:
        columns = int(op.opcode.split("x")[1])
        a_passes = 0 if re.match(r"\w+, R", op.operands) else 64 * _ROW_PASSES
        return {
            "action": Action.WARPGROUP_MMA,
            **self._mma(columns / 2, a_passes, a_passes + columns * _ROW_PASSES),
            "queue_depth": self._machine.mma_queue - bool(a_passes),
            "closes_group": "gsb0" in op.operands,
        }

    def _make_step(self, place: int) -> Step:
        op = self._ops[place]
        fields = self._by_opcode(op.opcode)
        if event_of(op.opcode) is Event.WARPGROUP_MMA:
            fields = self._warpgroup_mma(op)
        elif "DEPBAR.LE" in op.opcode:
            action = Action.AWAIT_MMAS if op.opcode.startswith("WARPGROUP") else Action.AWAIT_COPIES
            fields = {"action": action, "passes": int(op.operands.split(",")[1], 16)}
        elif fields.get("pipe") in (Unit.FMA, Unit.ALU):
            even, odd = _bank_reads(op, self._ops[max(place - 2, 0) : place])
            fields = {**fields, "even_reads": min(even, 3), "odd_reads": min(odd, 3)}
        stall = max(op.stall, 1 + op.yields)
        fields = {**fields, "result_scoreboard": op.result_scoreboard, "operand_scoreboard": op.operand_scoreboard}
        return Step(place=place, stall=stall, yields=op.yields, awaits=op.awaits, **fields)

    def _tensor_mma(self, event: int) -> dict[str, Any]:
        """A single CTA's 64 rows take as long as 128."""
        machine, totals = self._machine, self._totals[event]
        paired = "cta_group::2" in self._flow.code[event].opcode
        # With A in tensor memory the instruction's descriptor is the second operand, and only B's rows are read.
        rows_read = totals["shared_bytes"] // totals["runs"] // _MMA_ROW_BYTES
        a_is_shared = _shape(int(totals["operands"][1]))[1] != rows_read
        rows, columns = _shape(int(totals["operands"][1 + a_is_shared]))
        if not paired:
            a_passes = a_is_shared * rows * _ROW_PASSES
            fields = self._mma(columns / 2, a_passes, a_passes + columns * _ROW_PASSES)
        else:
            a_passes = a_is_shared * rows / 2 * _ROW_PASSES
            cycles = max(columns / 2 * rows / 256, machine.least_mma_interval)
            fields = self._mma(cycles, a_passes, a_passes * machine.pair_operand_cost + columns / 2 * _ROW_PASSES)
            fields["latency"] += machine.pair_latency
        return {"action": Action.TENSOR_MMA, **fields, "queue_depth": machine.mma_queue, "paired": paired}

    def _bulk_copy(self, event: int, stores: bool) -> dict[str, Any]:
        machine, totals = self._machine, self._totals[event]
        size, buffer = totals["global_bytes"] / totals["runs"], totals["buffer"]
        sizes = {"port_bytes": totals["shared_bytes"] / totals["runs"], "l2_bytes": size}
        dram_bytes = size * self._traffic.dram_share[buffer]
        if stores:
            # Reductions meet in L2, so DRAM gets each sum only once.
            sizes["dram_bytes"] = dram_bytes if self._flow.code[event].opcode.startswith("cp.reduce") else size
            return {"action": Action.BULK_STORE, "latency": machine.tma_store_latency, **sizes}
        latency = machine.tma_latency + self._traffic.latency[buffer] - machine.l2_latency
        return {"action": Action.BULK_LOAD, "latency": latency, "dram_bytes": dram_bytes, **sizes}

    def _event(self, event: int) -> dict[str, Any]:
        """What the emulator's run says of a step that stands for this PTX instruction."""
        machine = self._machine
        match event_of(self._flow.code[event].opcode):
            case Event.POLL:
                return {"action": Action.POLL, "latency": machine.poll_latency}
            case Event.ARRIVE | Event.CLUSTER_ARRIVE | Event.REMOTE_STORE:
                return {"action": Action.SIGNAL, "latency": machine.arrive_latency}
            case Event.BARRIER | Event.CLUSTER_WAIT:
                return {"action": Action.BARRIER, "latency": machine.barrier_latency}
            case Event.TENSOR_MMA:
                return self._tensor_mma(event)
            case Event.COMMIT:
                return {"action": Action.COMMIT, "latency": machine.arrive_latency}
            case Event.BULK_LOAD | Event.BULK_STORE as kind:
                return self._bulk_copy(event, stores=kind is Event.BULK_STORE)
            case Event.ARRIVE_AFTER_COPIES:
                return {"action": Action.SIGNAL_AFTER_COPIES, "latency": machine.arrive_latency}
            case Event.CANCEL:
                return {"action": Action.SIGNAL, "latency": machine.cancel_latency}
        return {}

    def _accesses(self, route: Route, work: Work, way: str) -> tuple[NDArray[np.void], int]:
        """The totals of a route's PTX accesses of one kind and one `_way`, and the words that a lane moved in all."""
        places, words = [], 0
        for block in set(route.stretch.blocks):
            for place in self._flow.blocks[block]:
                opcode = self._flow.code[place].opcode
                found = work_of(opcode)
                if found and found[0] is work and _way(opcode) == way:
                    places.append(place)
                    words += found[1] * int(self._totals["runs"][place])
        return self._totals[places], words

    def _access(self, route: Route, opcode: str) -> dict[str, Any]:
        """The sizes of a load or a store. ptxas merges and splits them, so each takes the mean of its stretch."""
        found, way = work_of(opcode), _way(opcode)
        if not found or found[0] not in (Work.SHARED_WORD, Work.GLOBAL_WORD):
            return {}
        totals, words = self._accesses(route, found[0], way)
        if not words:
            return {}
        share = found[1] / words
        if found[0] is Work.SHARED_WORD:
            passes = totals["shared_bytes"].sum() / _PASS_BYTES + totals["bank_conflicts"].sum()
            return {"passes": max(share * passes, 1)}
        sizes, buffers, traffic = share * totals["global_bytes"], totals["buffer"], self._traffic
        if way == "store":
            dram_bytes = sizes @ traffic.dram_share[buffers] if opcode.startswith("RED") else sizes.sum()
            return {"port_bytes": sizes.sum(), "l2_bytes": sizes.sum(), "dram_bytes": dram_bytes}
        missed = 1 if re.search("GPU|SYS|BYPASS|ATOM", opcode) else 1 - traffic.l1_share[buffers].min()
        return {
            **dict.fromkeys(("port_bytes", "l2_bytes"), missed * sizes.sum()),
            "dram_bytes": sizes @ traffic.dram_share[buffers],
            "latency": (1 - missed) * self._machine.l1_latency + missed * traffic.latency[buffers].max(),
        }

    def steps(self, route: Route) -> list[Step]:
        access = cache(partial(self._access, route))
        following = iter([*(leg.ops.start for leg in route.legs if leg.ops), route.end][1:])
        steps: list[Step] = []
        for leg in route.legs:
            for place in leg.ops:
                sizes = access(self._ops[place].opcode)
                steps.append(self._step(place)._replace(**sizes) if sizes else self._step(place))
            if not leg.ops:
                steps.append(Step())
            elif next(following) != leg.ops.stop:
                steps[-1] = steps[-1]._replace(stall=steps[-1].stall + self._machine.taken_branch)
            if leg.event is not None:
                steps[-1] = steps[-1]._replace(event=leg.event, **self._event(leg.event))
        return steps
