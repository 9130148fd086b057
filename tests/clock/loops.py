"""Pieces of PTX for loops whose cycles are known."""

from fmhatune.emulator import clock

B200 = clock.machine_for("sm100")
FMA, EX2 = "fma.rn.f32 %r{0}, %r{0}, %r40, %r41;", "ex2.approx.ftz.f32 %r{0}, %r{0};"
LOAD = "".join(f"ld.volatile.shared.u32 %r{n}, [%mine];" for n in (*range(16), 40, 41))
KEEP = "".join(f"st.volatile.shared.u32 [%mine], %r{n};" for n in range(16))


def looped(body, rounds, label="LOOP"):
    turn = f"add.u32 %r50, %r50, 1; setp.lt.u32 %p7, %r50, {rounds}; @%p7 bra {label};"
    return f'mov.u32 %r50, 0; {label}: .pragma "nounroll"; {body} {turn}'


def chains(instruction, count, length):
    return "".join(instruction.format(n) for _ in range(length) for n in range(count))
