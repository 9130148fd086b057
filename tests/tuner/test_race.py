"""The race loop, on a simulated card whose stream and clock are ours."""

import statistics
from dataclasses import dataclass

import pytest
import torch

from fmhatune.check.gate import PreparedCase
from fmhatune.measure.contender import FINAL, TRIAL, Pace
from fmhatune.measure.race import joules, race, race_in_long_turns
from fmhatune.measure.rotation import rotated_calls
from fmhatune.operations.operation import Case
from fmhatune_kernels.problem import Problem


class Card:
    """Queued work runs in order. The host's time moves only when it waits, or by a little at each look."""

    def __init__(self, slowdown_per_second=0.0):
        self.host = self.busy_until = self.idle = 0.0
        self.slowdown, self.order = slowdown_per_second, []

    def now(self):
        self.host += 1e-5
        return self.host

    def rest(self, seconds):
        self.host = max(self.host, self.busy_until) + seconds

    def mark(self):
        return Event(self, max(self.host, self.busy_until))


@dataclass
class Event:
    card: Card
    at: float

    def synchronize(self):
        self.card.host = max(self.card.host, self.at)

    def query(self):
        return self.card.now() >= self.at

    def elapsed_time(self, end):
        assert self.card.host >= end.at, "the event has not happened yet"
        return 1000 * (end.at - self.at)


@dataclass
class Graph:
    card: Card
    seconds: float

    def replay(self):
        card, start = self.card, max(self.card.host, self.card.busy_until)
        card.idle += start - card.busy_until
        card.busy_until = start + self.seconds * (1 + card.slowdown * start)
        card.order.append(self.seconds)


def run(card, pace, *seconds):
    return race([Graph(card, each) for each in seconds], pace, lambda: None, card)


def test_contenders_meet_in_shuffled_rounds_and_drift_cancels():
    card = Card(slowdown_per_second=0.04)
    one, two, three = run(card, Pace(False, 15, 1.0, 2.0), 4e-3, 4.2e-3, 5e-3)
    assert len(one) == len(two) == len(three) >= 15
    assert max(one) > 1.06 * min(one)
    assert statistics.median(b / a for a, b in zip(one, two, strict=True)) == pytest.approx(1.05, rel=1e-3)
    rounds = {tuple(card.order[at : at + 3]) for at in range(0, len(card.order), 3)}
    assert {tuple(sorted(each)) for each in rounds} == {(4e-3, 4.2e-3, 5e-3)}
    assert len(rounds) == 6


def test_a_sustained_race_heats_first_and_never_leaves_the_card_idle():
    card = Card()
    (samples,) = run(card, Pace(False, 5, heat_seconds=1.0, seconds=2.0), 4e-3)
    assert (len(card.order), len(samples)) == (pytest.approx(750, abs=3), pytest.approx(500, abs=3))
    assert card.idle < 1e-3


def test_a_rested_race_pauses_before_each_sample_and_does_not_count_the_pause():
    card = Card()
    one, two = run(card, FINAL["rested"], 4e-3, 5e-3)
    assert (one, two) == (pytest.approx([4000] * 11), pytest.approx([5000] * 11))
    assert card.idle == pytest.approx(22 * 0.03, rel=0.01)


@dataclass
class CappedGraph(Graph):
    """Under a power cap the card's slowness drifts to what the running kernel's power allows, within 0.25 s."""

    slowness_alone: float

    def replay(self):
        card, start = self.card, max(self.card.host, self.card.busy_until)
        slowness = getattr(card, "slowness", 1.0)
        card.slowness = slowness + (self.slowness_alone - slowness) * min(self.seconds / 0.05, 1)
        card.busy_until = start + self.seconds * slowness
        card.order.append(self.slowness_alone)


def test_only_long_turns_charge_a_kernel_for_its_own_power():
    card, seen = Card(), [set(), set()]
    graphs = [CappedGraph(card, 4e-3, slowness) for slowness in (1.1, 1.0)]
    hungry, frugal = map(statistics.median, race(graphs, Pace(False, 15, 1.0, 2.0), lambda: None, card))
    assert hungry / frugal == pytest.approx(1.0, abs=0.01)
    watches, start = [lambda own=own: own.add(card.order[-1]) for own in seen], card.host
    hungry, frugal = race_in_long_turns(graphs, FINAL["sustained"], watches, card)
    assert (hungry, frugal) == (pytest.approx([4400] * 6, rel=1e-3), pytest.approx([4000] * 6, rel=1e-3))
    assert seen == [{1.1}, {1.0}]
    assert card.host - start == pytest.approx(FINAL["sustained"].least_seconds(2), rel=0.05)


def test_a_call_that_outlasts_its_turn_is_still_timed():
    card = Card()
    (samples,) = race_in_long_turns([Graph(card, 2.0)], FINAL["sustained"], [lambda: None], card)
    assert samples == pytest.approx([2e6] * 6)


def test_a_trial_ends_early_only_for_a_clear_loser():
    assert len(run(Card(), TRIAL["rested"], 4.2e-3, 4e-3)[0]) == 4  # The fourth round was queued already.
    assert len(run(Card(), TRIAL["rested"], 4.1e-3, 4e-3)[0]) == TRIAL["rested"].rounds
    assert len(run(Card(), TRIAL["rested"], 3e-3, 4e-3)[0]) == TRIAL["rested"].rounds


def test_energy_is_read_from_jump_to_jump_of_the_counter():
    card = Card()
    assert joules(Graph(card, 4e-3), lambda: 700 * (card.host // 0.1 * 0.1), card) == pytest.approx(2.8, rel=0.01)
    assert joules(Graph(card, 4e-3), lambda: 0.0, card) is None


def test_rotated_calls_have_tensors_of_their_own_and_share_a_packed_batchs_starts():
    problem = Problem.of(64, 40, batch=3, heads=2, varlen=True)
    calls = rotated_calls(problem, PreparedCase(Case("", problem), torch.device("cpu")).call, sets=3)
    addresses = {name: len({call[name].data_ptr() for call in calls}) for name in ("q", "k", "v", "o", "starts_q")}
    assert addresses == {"q": 3, "k": 3, "v": 3, "o": 3, "starts_q": 1}
    assert all(call["k"].float().std() > 0.9 for call in calls)
