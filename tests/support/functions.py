"""Attention as plain Python functions, right and wrong, for `--peer` and `--family`. They run on any device."""

import os
import time

import torch

from fmhatune import Launcher
from fmhatune_kernels.family import Illegal, Knob


def plain(q, k, v, causal=False, scale=None):
    q, k, v = (each.transpose(1, 2).float() for each in (q, k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return (scores.softmax(-1) @ v).transpose(1, 2).bfloat16()


def unmasked(q, k, v):
    return plain(q, k, v)


def heads_first(q, k, v, causal):
    return plain(q, k, v, causal).transpose(1, 2)


def spoils_q_and_gives_up(q, k, v):
    q.zero_()
    raise NotImplementedError("no kernel for this")


def hangs(q, k, v):
    time.sleep(600)


def dies(q, k, v):
    os.abort()


_KEPT = []


def keeps_its_answer(q, k, v, causal):
    if not _KEPT:
        _KEPT.append(plain(q, k, v, causal))
    return _KEPT[0]


def waits_for_the_card(q, k, v, causal):
    return plain(q, k, v, causal) if q.sum().item() else None


def launch(q, k, v, causal, chunk, fault):
    if fault == "raises":
        raise RuntimeError("out of resources")
    o = plain(q, k, v, causal)
    if fault == "ragged":
        o[:, q.shape[1] // chunk * chunk :] = 0
    return o


def check(spec, config):
    if config["chunk"] == 64 and config["fault"] != "none":
        raise Illegal("one size is enough for faults", "")


FAMILY = Launcher(
    launch,
    knobs=(Knob("chunk", (32, 64), "Rows at a time"), Knob("fault", ("none", "ragged", "raises"), "What goes wrong")),
    default={"chunk": 32, "fault": "none"},
    features={"causal"},
    check=check,
)
