"""Draws some steps of timelines from `tune explain --trace`, for the docs.

python benchmarks/clock/picture.py timeline.json docs/timeline.svg
python benchmarks/clock/picture.py tmem.json smem.json docs/p-path-64.svg     two tracks of each, by its file's name
"""

import itertools
import json
import sys
from collections.abc import Iterator
from html import escape
from pathlib import Path

MHZ, FIRST_CYCLE, CYCLES = 1650, 24_000, 7_000
TRACKS = ("warp 0", "warp 4", "warp 8", "warp 14", "tensor cores", "TMA 0")
COMPARED_TRACKS = ("warp 0", "tensor cores")
LEFT, WIDTH, ROW, TOP = 110, 860, 28, 22
COLOURS = {"runs": "#7fc8a9", "waits": "#e4e4e4", "MMA": "#f4a259", "load": "#8ab6e8", "store": "#8ab6e8"}


def _x(cycle: float) -> float:
    return LEFT + WIDTH * min(max((cycle - FIRST_CYCLE) / CYCLES, 0), 1)


def _track(events: list[dict], name: str, top: int) -> Iterator[str]:
    ours = [event for event in events if event["pid"] == 1]
    names = {event["tid"]: event["args"]["name"] for event in ours if event["name"] == "thread_name"}
    for event in ours:
        if event["ph"] != "X" or names[event["tid"]] != name:
            continue
        left, right, label = _x(event["ts"] * MHZ), _x((event["ts"] + event["dur"]) * MHZ), event["name"]
        if right > left:
            box = f'x="{left:.1f}" y="{top}" width="{right - left:.1f}" height="{ROW - 5}"'
            yield f'<rect {box} fill="{COLOURS[label.split()[0]]}" stroke="white" stroke-width="0.5"/>'
        if right - left > 5.4 * len(label) + 4:
            yield f'<text x="{left + 3:.0f}" y="{top + 16}">{escape(label)}</text>'


def draw(timelines: dict[str, list[dict]]) -> str:
    several = len(timelines) > 1
    rows = list(itertools.product(timelines, COMPARED_TRACKS if several else TRACKS))
    parts = []
    for cycles in range(0, CYCLES, 1000):
        parts.append(f'<text x="{_x(FIRST_CYCLE + cycles):.0f}" y="14">| {cycles:,}{" cycles" * (not cycles)}</text>')
    for row, (title, name) in enumerate(rows):
        top = TOP + ROW * row
        parts.append(f'<text x="4" y="{top + 16}">{escape(f"{title}: " * several + name)}</text>')
        parts += _track(timelines[title], name, top)
    size = f'width="{LEFT + WIDTH + 4}" height="{TOP + ROW * len(rows)}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


if __name__ == "__main__":
    *sources, target = map(Path, sys.argv[1:])
    target.write_text(draw({path.stem: json.loads(path.read_text())["traceEvents"] for path in sources}))
