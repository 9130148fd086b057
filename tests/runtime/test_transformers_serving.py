"""Steps of `generate` whose masks stay on the device, and continuous batching with its paged cache."""

import copy
import random
from dataclasses import fields, replace
from pathlib import Path
from unittest import mock

import pytest
import torch

import fmhatune

transformers = pytest.importorskip("transformers")
from transformers import masking_utils as masking  # noqa: E402
from transformers.generation.continuous_batching import initialization  # noqa: E402

from fmhatune.deploy.table import read_table  # noqa: E402
from fmhatune.runtime.hugging_face import decoding, masks  # noqa: E402
from fmhatune.runtime.hugging_face.kernels import IMPLEMENTATIONS, Kernels  # noqa: E402
from fmhatune.runtime.operator import Attention  # noqa: E402
from fmhatune_kernels.problem import Spec  # noqa: E402
from support.llamas import SMALL, assert_as_good, generate_alike, models, tokens  # noqa: E402

RELEASED_TABLE = next((Path(__file__).parents[1] / "released" / "fd24972" / "deploy").glob("*.json"))
PROMPTS = (5, 14, 45)  # With four new tokens each, a position belongs to one request.


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def test_a_step_shows_each_query_just_its_keys():
    chance = random.Random(0)
    for _ in range(100):
        size, cached, spare = chance.choice([None, 1, 4]), chance.randint(1, 9), chance.choice([0, 3])
        function = masking.sliding_window_causal_mask_function(size) if size else masking.causal_mask_function
        real = torch.tensor([[chance.random() < 0.7 for _ in range(cached + 1)] for _ in range(3)])
        request = {"batch_size": 3, "q_length": 1, "kv_length": cached + 1 + spare, "mask_function": function}
        request |= {"q_offset": torch.tensor(cached) if spare else cached, "attention_mask": real, "device": "cpu"}
        step = masks.make_mask(**request, local_size=size, kernels=Kernels(Attention(""))).description.step
        seen = masking.sdpa_mask(**request, allow_is_causal_skip=False)[:, 0, 0]
        cache = torch.randn(3, 2, request["kv_length"], 8).transpose(1, 2)
        pool, pages = decoding._in_pages_of_one(cache), step.chosen + 2 * step.entry_starts
        assert pool.data_ptr() == cache.data_ptr()
        for entry in range(3):
            assert torch.equal(pool[pages[entry, : step.lengths[entry]], 0], cache[entry, seen[entry]])


@pytest.mark.parametrize("padded", [False, True])
def test_the_mask_of_a_step_reads_no_value_on_the_host(padded):
    """A meta tensor has none to read."""
    real = torch.ones(2, 6, dtype=torch.bool, device="meta") if padded else None
    options = {"q_offset": torch.tensor(5, device="meta"), "attention_mask": real, "device": "meta"}
    mask = masks.make_mask(2, 1, 9, masking.causal_mask_function, **options, kernels=Kernels(Attention("")))
    assert (mask.description.step.lengths.shape, mask.description.step.chosen is not None) == ((2,), padded)


def test_a_released_table_is_not_asked_for_kernels_that_it_lacks():
    assert not Kernels(Attention(""), read_table(RELEASED_TABLE)).takes_a_cache(True, None)


@pytest.fixture
def llama(cache_place):
    fmhatune.register_transformers(cache_place.table)
    return models(transformers.LlamaConfig(**SMALL), cache_place.device)


@pytest.fixture
def caches_seen(llama, monkeypatch):
    """Notes whether each call over a cache appends, and its page size."""
    attention, calls = IMPLEMENTATIONS["fmhatune"].attention, set()
    original = attention.with_kvcache

    def with_kvcache(q, k_cache, v_cache, *new, **options):
        calls.add((bool(new), k_cache.shape[1] if "page_table" in options else None))
        return original(q, k_cache, v_cache, *new, **options)

    monkeypatch.setattr(attention, "with_kvcache", with_kvcache)
    return calls


@pytest.mark.slow
def test_a_table_tuned_for_a_cache_alone_serves_generate(cache_place, llama, caches_seen, monkeypatch):
    table = replace(read_table(RELEASED_TABLE), by_spec={Spec(64, "bf16", True, cache=True): None})
    attention = IMPLEMENTATIONS["fmhatune"].attention
    monkeypatch.setitem(IMPLEMENTATIONS, "fmhatune", Kernels(attention, table))
    monkeypatch.setattr(Attention, "__call__", None)
    monkeypatch.setattr(Attention, "varlen", None)
    mask = torch.ones_like(ids := tokens(cache_place.device, 20))
    generate_alike(llama, ids, mask)
    mask[1, :7] = 0
    generate_alike(llama, ids, mask)
    assert (False, 1) in caches_seen


def batching_config(**options):
    names = {each.name for each in fields(transformers.ContinuousBatchingConfig)}
    page_size = {"page_size" if "page_size" in names else "block_size": 16}
    sizes = {"num_blocks": 16, "max_batch_tokens": 32, "max_requests_per_batch": 4}
    return transformers.ContinuousBatchingConfig(**page_size, **sizes, **options)


def generate_batch(model, warmup=False, **options):
    prompts = [tokens("cpu", length)[0].tolist() for length in PROMPTS]
    generation = transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1, pad_token_id=0)
    done = model.generate_batch(prompts, generation, batching_config(**options), warmup=warmup)
    return sorted((each.prompt_ids + each.generated_tokens for each in done.values()), key=len)


def batch_alike(three, **options):
    """Our model generates, and the logits of its decodes are held to those of the others on the same text."""
    logits = {}

    def note(module, args, kwargs, output):
        if kwargs.get("max_length_q", kwargs.get("max_seqlen_q")) == 1:
            logits.update(zip(kwargs["position_ids"][0].tolist(), output.logits[0], strict=True))

    with three[0].register_forward_hook(note, with_kwargs=True):
        texts = generate_batch(three[0], use_cuda_graph=False, use_async_batching=False, **options)
    assert [len(text) for text in texts] == [length + 4 for length in PROMPTS]
    assert three[0].config._attn_implementation == "fmhatune"
    places = [(text, at) for text in texts for at in range(len(text) - 4, len(text) - 1) if at in logits]
    others = (
        torch.stack([model(torch.tensor([text], device=model.device)).logits[0, at] for text, at in places])
        for model in three[1:]
    )
    assert_as_good(torch.stack([logits[at] for _, at in places]), *others)
    return texts


@pytest.mark.parametrize("block_table", [False, True])
def test_continuous_batching(cache_place, llama, caches_seen, block_table, monkeypatch):
    if cache_place.device == "cpu":  # Transformers gives a block table only on a GPU.
        (check,) = (name for name in vars(initialization) if name.startswith("ensure_"))
        on_a_gpu = mock.patch("torch.cuda.is_available", lambda: True)
        monkeypatch.setattr(initialization, check, on_a_gpu(getattr(initialization, check)))
    batch_alike(llama, max_blocks_per_request=4 * block_table)
    assert ((True, 16) in caches_seen) == block_table


@pytest.mark.slow
@pytest.mark.dsl
@pytest.mark.usefixtures("emulated_card")
def test_windows_and_soft_caps_in_padded_steps_and_in_continuous_batching():
    fmhatune.register_transformers()
    extras = {"sliding_window": 8, "attn_logit_softcapping": 1.0, "head_dim": 64}
    three = models(transformers.Gemma2Config(**SMALL, **extras), "cpu", "eager")
    batch_alike(three)
    mask = torch.ones_like(ids := tokens("cpu", 6))
    mask[1, :3] = 0
    generate_alike(three, ids, mask, cache_implementation="static")


@pytest.mark.dsl
@pytest.mark.usefixtures("emulated_card")
def test_a_name_with_flash_in_it():
    fmhatune.register_transformers(name="flash_fmhatune")
    fmhatune.register_transformers()
    ours = models(transformers.LlamaConfig(**SMALL), "cpu")[0]
    renamed = copy.deepcopy(ours)
    renamed.set_attn_implementation("flash_fmhatune")
    assert torch.equal(renamed(tokens("cpu", 9)).logits, ours(tokens("cpu", 9)).logits)


@pytest.mark.gpu
def test_continuous_batching_in_cuda_graphs(gpu_cache_table):
    fmhatune.register_transformers(gpu_cache_table)
    three = models(transformers.LlamaConfig(**SMALL), "cuda")
    # With no warm-up, Transformers may copy the first batch in on one stream before it has zeroed its room on another.
    texts = generate_batch(three[0], warmup=True, use_cuda_graph=True)
    for text, length in zip(texts, PROMPTS, strict=True):
        logits = three[2](torch.tensor([text[:-1]], device="cuda")).logits[0, length - 1 :]
        chosen = logits[range(4), text[length:]]
        assert (logits.amax(1) - chosen < 0.1 * logits.std()).all()  # Rounding may swap two tokens that nearly tie.


@pytest.mark.gpu
def test_a_step_over_a_static_cache_replays_in_a_cuda_graph(gpu_cache_table):
    fmhatune.register_transformers(gpu_cache_table)
    three, ids = models(transformers.LlamaConfig(**SMALL), "cuda"), tokens("cuda", 24)
    cache, token = transformers.StaticCache(three[0].config, max_cache_len=32), ids[:, 20:21].clone()
    for part in (ids[:, :20], token):
        three[0](part, past_key_values=cache)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = three[0](token, past_key_values=cache).logits
    for position in range(21, 24):
        token.copy_(ids[:, position : position + 1])
        graph.replay()
    assert_as_good(logits, *(model(ids).logits[:, -1:] for model in three[1:]))
