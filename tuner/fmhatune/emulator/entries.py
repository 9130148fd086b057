"""Reads the kernels (`.entry`) of a PTX module: their names, their parameters, and each as a module of its own."""

import re

_ENTRY = re.compile(r"^[ \t]*(?:\.(?:visible|weak)\s+)?\.entry\s+([\w$%]+)", re.MULTILINE)
_BRACE = re.compile(r'//[^\n]*|/\*.*?\*/|"[^"\n]*"|([{}])', re.DOTALL)  # Comments and strings may hold braces too.
_PARAM = re.compile(r"\.param\s+(?:\.align\s+\d+\s+)?\.[a-z]+(\d+)\s[^,)\[]*(?:\[(\d+)\])?")


def _end_of_body(ptx: str, start: int) -> int:
    depth = 0
    for token in _BRACE.finditer(ptx, start):
        if token[1]:
            depth += 1 if token[1] == "{" else -1
            if depth == 0:
                return token.end()
    return len(ptx)


def isolate_entry(ptx: str, name: str) -> str | None:
    """The module with only the named kernel, or None if it has no such kernel.

    The other kernels become blank lines, so that a finding's line numbers hold for the whole module too.
    """
    entries = list(_ENTRY.finditer(ptx))
    if name not in (entry[1] for entry in entries):
        return None
    for entry in reversed(entries):
        if entry[1] != name:
            start, end = entry.start(), _end_of_body(ptx, entry.end())
            ptx = ptx[:start] + "\n" * ptx.count("\n", start, end) + ptx[end:]
    return ptx


def parameter_sizes(ptx: str) -> list[int]:
    """The bytes of each parameter of a module's only kernel."""
    header = ptx.partition(".entry")[2].partition(")")[0]
    return [int(bits) // 8 * int(count or 1) for bits, count in _PARAM.findall(header)]
