"""Short names for problems and peers, and the parts by which a problem is chosen."""

from collections.abc import Collection
from typing import Any

from fmhatune.operations import is_memory_bound
from fmhatune_kernels.problem import FIELDS, Problem

PEERS = {"fa4": "FlashAttention-4", "fa3": "FlashAttention-3", "cudnn": "cuDNN", "flash": "torch flash"}
_KIND = "kind"
_FIRST_PARTS = {_KIND: "Kind", "hd": "Head size", "causal": "Mask", "seq": "Queries", "seq_k": "Keys"}
_SHAPE = _FIRST_PARTS | {"batch": "Batch", "heads": "Heads", "kv_heads": "KV heads", "hd_v": "V's head size"}
_LABELS = _SHAPE | {"dtype": "Type", "kv_dtype": "KV type", "page_size": "Page size", "lse": "LSE"}
_KIND_HELP = "A decode is a forward pass with so few queries that memory sets its pace. A mixed batch has prompts too."
_ALWAYS_SHOWN = ("hd", "causal", "seq")
_USUAL_TOKENS, _USUAL_WIDTH = 16384, 2048  # A name leaves out a batch and heads that make these.


def peer_name(name: str) -> str:
    return PEERS.get(name, name)


def length(tokens: int) -> str:
    return f"{tokens // 1024}k" if tokens % 1024 == 0 else str(tokens)


def kind_of(problem: Problem) -> str:
    """The problem's operation, or else "decode", or "mixed" for a batch of decodes and prompts."""
    if problem.decodes:
        return "mixed"
    return "decode" if problem.seq < problem.seq_k and is_memory_bound(problem) else problem.spec.operation


def _sizes(problem: Problem) -> list[str]:
    usual_batch = problem.seq == problem.seq_k and problem.batch * problem.seq == _USUAL_TOKENS
    keys = f" over {length(problem.seq_k)}" if problem.seq_k != problem.seq else ""
    return [length(problem.seq) + keys, *[f"batch {problem.batch}"] * (not usual_batch)]


def _heads(problem: Problem) -> list[str]:
    if problem.kv_heads != problem.heads:
        return [f"{problem.heads}/{problem.kv_heads} heads"]
    return [f"{problem.heads} heads"] * (problem.heads * problem.hd != _USUAL_WIDTH)


def _features(problem: Problem) -> list[str]:
    """Each further field that is not at its default, but for one that the problem's kind implies."""
    unusual = (name for name in FIELDS if getattr(problem, name) != FIELDS[name].default)
    words = problem.words()
    implied = "varlen" if problem.decodes else kind_of(problem)
    named = [name for name in unusual if name not in (*_SHAPE, implied)]
    return [name if words[name] == "true" else f"{name} {words[name]}" for name in named]


def short_name(problem: Problem, sizes: bool = True) -> str:
    """A name such as "hd 128, 4k, causal". It leaves out only what is usual, so no two problems share one.

    Without `sizes`, it names all the problems that differ only in their lengths and batches.
    """
    kind = kind_of(problem)
    hd = f"hd {problem.hd}" + (f"/{problem.hd_v}" if problem.hd_v else "")
    lengths, *batch = _sizes(problem)
    parts = [*[kind] * (kind != "forward"), hd, *[lengths] * sizes, *["causal"] * problem.causal]
    return ", ".join([*parts, *batch * sizes, *_heads(problem), *_features(problem)])


def size_name(problem: Problem) -> str:
    """What `short_name` leaves out without `sizes`."""
    return ", ".join(_sizes(problem))


def _value(problem: Problem, part: str) -> Any:
    return kind_of(problem) if part == _KIND else problem.value_of(part)


def _word(part: str, value: Any) -> str:
    if part == "causal":
        return "causal" if value else "none"
    if part == "kv_dtype" and value is None:
        return "as Q"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return "none" if value is None else length(value) if part in ("seq", "seq_k") else str(value)


def parts_of(problems: Collection[Problem]) -> list[dict[str, Any]]:
    """The parts in which the problems differ, in the order in which they are chosen.

    Each has its `values` in order, and in `of_each` the place there of each problem's. A page offers a part that is not
    `always` shown only while the parts before it leave a choice.
    """
    all_square = all(problem.seq == problem.seq_k for problem in problems)
    parts, labels = [], _LABELS | ({"seq": "Length"} if all_square else {})
    for part in dict.fromkeys([*_FIRST_PARTS, *FIELDS]):
        of_each = [_value(problem, part) for problem in problems]
        values = sorted(set(of_each), key=lambda value: (value is not None, value != "forward", value))
        if len(values) > 1 or part in _ALWAYS_SHOWN:
            places = {value: place for place, value in enumerate(values)}
            about = {
                "label": labels.get(part, part.capitalize()),
                "help": FIELDS[part].help if part in FIELDS else _KIND_HELP,
            }
            choices = {"values": [_word(part, value) for value in values], "of_each": [places[v] for v in of_each]}
            parts.append({**about, **choices, "always": part in _ALWAYS_SHOWN})
    return parts
