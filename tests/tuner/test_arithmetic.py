import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fmhatune.host.machine import Card, visible
from fmhatune.measure.ratio import time_ratio
from fmhatune.measure.rotation import rotation
from fmhatune.records import Timing
from fmhatune_kernels.problem import Problem


def test_causal_work_is_not_half_the_rectangle():
    assert Problem.of(64, 128, 4096, causal=True).pairs == 516_160


@settings(derandomize=True, max_examples=50, database=None)
@given(st.integers(1, 40), st.integers(1, 40))
def test_pairs_are_those_that_the_mask_leaves(seq, seq_k):
    counted = sum(key <= row + seq_k - seq for row in range(seq) for key in range(seq_k))
    assert Problem.of(64, seq, seq_k, causal=True).pairs == counted


def test_small_shapes_rotate_through_more_than_the_l2():
    small, l2 = Problem.of(64, 512, batch=1, heads=4), 50 * 2**20
    sets, calls = rotation(small, l2)
    assert sets * small.tensor_bytes >= 3 * l2
    assert calls % sets == 0
    assert rotation(Problem.of(64, 16384), l2) == (1, 1)


def test_a_cache_rotates_through_twenty_times_the_l2_where_there_is_room():
    decode, l2 = Problem.of(128, 1, 8192, batch=8, heads=32, kv_heads=8), 50 * 2**20
    assert rotation(decode, l2)[0] * decode.tensor_bytes >= 20 * l2
    assert rotation(decode, l2, most_sets=2)[0] == 2


def test_a_ratio_sees_through_drift_and_its_interval_covers_the_truth():
    chance, covered = random.Random(0), 0
    for _ in range(200):
        one, other = (Timing([t * (1 + i / 100) * chance.gauss(1, 0.01) for i in range(21)]) for t in (105, 100))
        ratio = time_ratio(one, other)
        assert ratio.median == pytest.approx(1.05, abs=0.02)  # five standard errors
        covered += ratio.low <= 1.05 <= ratio.high
    assert covered >= 188


@pytest.mark.parametrize(
    ("selection", "expected"), [(None, "ab"), ("", ""), ("1", "b"), ("GPU-b,0", "ba"), ("-1", ""), ("0,7,1", "a")]
)
def test_visible_devices(selection, expected):
    cards = [Card(name, "sm90", "580", f"GPU-{name}1", 1) for name in "ab"]
    assert "".join(card.name for card in visible(cards, selection)) == expected
