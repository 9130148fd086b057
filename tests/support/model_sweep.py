"""Holds one tiny model on our attention to the same model on eager attention.

Both run in float32, and only attention's inputs are rounded to bf16, so that little else can differ. Each model sets
its own tolerance: a quarter of what losing one key does to its logits. A wrong mask costs at least a key.
"""

import contextlib
import math
from collections import Counter
from typing import NamedTuple

import torch
import transformers

from fmhatune.errors import UsageError
from fmhatune.workload.mix import mix_of
from fmhatune_kernels.problem import Problem
from support.tiny_models import VOCABULARY, tiny_config, tiny_model

TOKENS, NEW_TOKENS, LOST_KEY = 24, 3, 12
PADDINGS = {
    "no padding": slice(0),
    "right padding": slice(17, None),
    "left padding": slice(5),
    "middle padding": slice(3, 6),
}
GENERATIONS = {"dynamic cache": "dynamic", "static cache": "static"}
CASES = ("no mask", *PADDINGS, "packed", *GENERATIONS)
# From the worst. An `unused` model never calls attention through Transformers, and a `skipped` one fails on eager too.
VERDICTS = ("wrong", "crashed", "right", "refused", "unused", "skipped")


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""
    share_of_a_key: float = 0.0


class Rounding:
    """Stands between a float32 model and the registered attention function."""

    def __init__(self, forward):
        self.forward, self.calls, self.loses_a_key = forward, 0, False

    def __call__(self, module, query, key, value, *rest, **keywords):
        self.calls += 1
        query, key, value = (tensor.bfloat16() for tensor in (query, key, value))
        if self.loses_a_key:
            value[:, :, LOST_KEY : LOST_KEY + 1] = 0
        return self.forward(module, query, key, value, *rest, **keywords)[0].float(), None


def inputs_of(model, case):
    ids = torch.randint(3, VOCABULARY, (2, TOKENS), generator=torch.Generator().manual_seed(1))
    inputs = {"input_ids": ids}
    if case == "packed":
        inputs |= {"position_ids": torch.cat([torch.arange(10), torch.arange(14)]).expand(2, -1), "use_cache": False}
    elif case != "no mask":
        inputs["attention_mask"] = torch.ones_like(ids)
        padding = PADDINGS.get(case, PADDINGS["left padding"])
        inputs["attention_mask"][1, padding] = 0
        ids[1, padding] = getattr(model.config, "pad_token_id", None) or 0
    if model.config.is_encoder_decoder and case not in GENERATIONS:
        inputs["decoder_input_ids"] = ids[:, :19].flip(0)
    return inputs


@torch.no_grad()
def logits_of(model, case):
    """A row for each token that is no padding. Generation is forced along one text."""
    inputs = inputs_of(model, case)
    torch.manual_seed(0)
    if case in GENERATIONS:
        forced = {"max_new_tokens": NEW_TOKENS, "prefix_allowed_tokens_fn": lambda _, ids: [len(ids) + 3]}
        settings = {"cache_implementation": GENERATIONS[case], "output_logits": True, "return_dict_in_generate": True}
        return torch.cat(model.generate(**inputs, **forced, **settings, disable_compile=True).logits)
    logits = model(**inputs).logits
    if "attention_mask" in inputs and logits.shape[:2] == inputs["attention_mask"].shape:
        return logits[inputs["attention_mask"].bool()]
    return logits.flatten(0, -2)


def _distance(logits, truth):
    """That of the worst token. Some models rule tokens out with an infinite logit."""
    return float((logits.clamp(-1e4, 1e4) - truth.clamp(-1e4, 1e4)).norm(dim=-1).max())


def _failure(error):
    refused = isinstance(error, ValueError) and "fmhatune" in str(error)
    return Outcome("refused" if refused else "crashed", f"{type(error).__name__}: {error}")


def _cost_of_a_key(model, rounding):
    whole = logits_of(model, "no mask")
    rounding.loses_a_key = True
    try:
        return _distance(logits_of(model, "no mask"), whole)
    finally:
        rounding.loses_a_key = False


def _compare(load, truths, rounding):
    """The outcome of each case, for the model that `load` gives."""
    try:
        model = load()
        cost_of_a_key = _cost_of_a_key(model, rounding)
    except Exception as error:
        return {"no mask": _failure(error)}
    outcomes = {}
    for case, truth in truths.items():
        calls = rounding.calls
        try:
            distance = _distance(logits_of(model, case), truth)
        except Exception as error:
            outcomes[case] = _failure(error)
            continue
        if rounding.calls == calls:
            outcomes[case] = Outcome("unused" if distance < 1e-4 else "wrong")
        else:
            share = distance / max(cost_of_a_key, 1e-9)
            outcomes[case] = Outcome("right" if share < 0.25 else "wrong", share_of_a_key=share)
    return outcomes


def judge(model_type, head, cases=CASES):
    """The outcome of each case for a model that is loaded on our attention, and of one after a switch from eager.

    `fmhatune.register_transformers` must have been called.
    """
    try:
        config = tiny_config(model_type, head)
        eager = tiny_model(config, head, "eager")
        unmasked = {"no mask": logits_of(eager, "no mask")}
    except Exception as error:
        return {"eager": Outcome("skipped", f"{type(error).__name__}: {error}")}
    truths = {}
    for case in cases:
        with contextlib.suppress(Exception):  # Not every model generates, or takes positions.
            truths[case] = logits_of(eager, case)

    def switched():
        eager.set_attn_implementation("fmhatune")
        return eager

    rounding = Rounding(transformers.AttentionInterface()["fmhatune"])
    transformers.AttentionInterface.register("fmhatune", rounding)
    try:
        outcomes = _compare(lambda: tiny_model(config, head, "fmhatune"), truths, rounding)
        return outcomes | {"switched": _compare(switched, unmasked, rounding)["no mask"]}
    finally:
        transformers.AttentionInterface.register("fmhatune", rounding.forward)


def summary_of(outcomes):
    """A model is right if it is in some case, and wrong or crashed in none. Its figure is that of its worst case."""
    case, worst = min(outcomes.items(), key=lambda item: VERDICTS.index(item[1].verdict))
    detail = "" if worst.verdict in ("right", "unused") else f"{case}: {worst.detail}"
    if worst.verdict == "right" and (refused := [case for case in outcomes if outcomes[case].verdict == "refused"]):
        detail = f"but refuses {', '.join(refused)}"
    return Outcome(worst.verdict, detail, max(outcome.share_of_a_key for outcome in outcomes.values()))


def _kind_of_call(module, query, key, value, mask, softcap=None, s_aux=None, **_):
    """A problem's fields, read off the tensors and the matrix that eager attention is given."""
    heads, queries, hd = query.shape[1:]
    seen = torch.ones(queries, key.shape[2], dtype=torch.bool) if mask is None else mask[0, 0] == 0
    rows, keys = seen.expand(queries, -1).nonzero(as_tuple=True)
    left = -1 if seen[-1, 0] else int((rows - keys).max())
    right = -1 if seen[0, -1] else int((keys - rows).max())
    shape = {"heads": heads, "kv_heads": key.shape[1], "hd_v": value.shape[3]}
    return Problem.of(hd, 1, **shape, causal=right == 0, window=(left, right), softcap=softcap, sinks=s_aux is not None)


def passed_to_attention(config, head):
    """The problems that a real forward pass poses, with their shares. No code of fmhatune's integration takes part."""
    calls = Counter()

    def spy(module, query, key, value, attention_mask, **keywords):
        calls[_kind_of_call(module, query, key, value, attention_mask, **keywords)] += 1
        return query.new_zeros((*query.shape[:3], value.shape[3])).transpose(1, 2).contiguous(), None

    transformers.AttentionInterface.register("spy", spy)
    transformers.AttentionMaskInterface.register("spy", transformers.AttentionMaskInterface()["eager"])
    logits_of(tiny_model(config, head, "spy"), "no mask")
    return {problem: count / calls.total() for problem, count in calls.items()}


def judge_config(model_type, head, folder):
    """Whether `--model` derives from the saved config just what the model passes to attention."""
    try:
        config = tiny_config(model_type, head)
        config.save_pretrained(folder)
        passed = passed_to_attention(config, head)
    except Exception as error:
        return Outcome("skipped", f"{type(error).__name__}: {error}")
    try:
        derived = mix_of({"seq": [1]}, model=folder)
    except UsageError as error:
        return Outcome("refused", str(error).removeprefix(f"{folder / 'config.json'}: "))
    if derived.keys() == passed.keys() and all(math.isclose(derived[each], passed[each]) for each in passed):
        return Outcome("right")
    return Outcome("wrong", f"--model gives {derived}, and the model passes {passed}")
