"""A seeded sample of benchmarks/transformers_sweep.py, and proof that its verdict can tell a wrong mask."""

import random

import pytest

import fmhatune
from fmhatune.runtime.operator import Attention

pytest.importorskip("transformers")
from fmhatune.runtime.hugging_face.registry import register
from support.model_sweep import judge, judge_config, summary_of
from support.tiny_models import SUBJECTS

SAMPLE = random.Random(0).sample(SUBJECTS, 60)


@pytest.mark.dsl
def test_a_sample_of_models_is_right_or_refused(emulated_card):
    fmhatune.register_transformers()
    outcomes = {subject: summary_of(judge(*subject, cases=("no mask", "left padding"))) for subject in SAMPLE[:16]}
    assert not {subject: each for subject, each in outcomes.items() if each.verdict in ("wrong", "crashed")}
    assert sum(each.verdict == "right" for each in outcomes.values()) >= 8


def test_problems_are_what_models_pass_to_attention(tmp_path):
    outcomes = {subject: judge_config(*subject, tmp_path) for subject in SAMPLE}
    assert not {subject: each for subject, each in outcomes.items() if each.verdict == "wrong"}
    assert sum(each.verdict == "right" for each in outcomes.values()) >= 30


class OneKeyTooMany(Attention):
    def __call__(self, q, k, v, window, **options):
        return super().__call__(q, k, v, window=(window[0] + 1, 0), **options)


@pytest.mark.dsl
def test_a_window_that_is_one_key_too_wide_is_wrong(emulated_card):
    register("fmhatune", OneKeyTooMany(""))
    assert judge("mistral", "CausalLM", cases=["no mask"])["no mask"].verdict == "wrong"
