"""Draws some steps of a timeline from `tune explain --trace`, for docs/explaining.md.

python benchmarks/clock/picture.py timeline.json docs/timeline.svg
"""

import json
import sys
from html import escape
from pathlib import Path

MHZ, FIRST_CYCLE, CYCLES = 1650, 24_000, 7_000
TRACKS = ("warp 0", "warp 4", "warp 8", "warp 14", "tensor cores", "TMA 0")
LEFT, WIDTH, ROW, TOP = 90, 860, 28, 22
COLOURS = {"runs": "#7fc8a9", "waits": "#e4e4e4", "MMA": "#f4a259", "load": "#8ab6e8", "store": "#8ab6e8"}


def _x(cycle: float) -> float:
    return LEFT + WIDTH * min(max((cycle - FIRST_CYCLE) / CYCLES, 0), 1)


def draw(events: list[dict]) -> str:
    ours = [event for event in events if event["pid"] == 1]
    names = {event["tid"]: event["args"]["name"] for event in ours if event["name"] == "thread_name"}
    parts = [f'<text x="4" y="{TOP + ROW * row + 16}">{name}</text>' for row, name in enumerate(TRACKS)]
    for cycles in range(0, CYCLES, 1000):
        parts.append(f'<text x="{_x(FIRST_CYCLE + cycles):.0f}" y="14">| {cycles:,}{" cycles" * (not cycles)}</text>')
    for event in ours:
        if event["ph"] != "X" or names[event["tid"]] not in TRACKS:
            continue
        left, right = _x(event["ts"] * MHZ), _x((event["ts"] + event["dur"]) * MHZ)
        top, label = TOP + ROW * TRACKS.index(names[event["tid"]]), event["name"]
        if right > left:
            box = f'x="{left:.1f}" y="{top}" width="{right - left:.1f}" height="{ROW - 5}"'
            parts.append(f'<rect {box} fill="{COLOURS[label.split()[0]]}" stroke="white" stroke-width="0.5"/>')
        if right - left > 5.4 * len(label) + 4:
            parts.append(f'<text x="{left + 3:.0f}" y="{top + 16}">{escape(label)}</text>')
    size = f'width="{LEFT + WIDTH + 4}" height="{TOP + ROW * len(TRACKS)}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(draw(json.loads(Path(sys.argv[1]).read_text())["traceEvents"]))
