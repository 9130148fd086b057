"""Small models on our kernels, held to the same models on SDPA."""

import pytest
import torch

import fmhatune

transformers = pytest.importorskip("transformers")
from support.llamas import SMALL, assert_as_good, generate_alike, models, tokens  # noqa: E402
from support.tiny_models import tiny_config, tiny_model  # noqa: E402


@pytest.fixture
def llama(place):
    fmhatune.register_transformers(place.table)
    with torch.no_grad():
        yield models(transformers.LlamaConfig(**SMALL), place.device)


@pytest.mark.parametrize("padding", [slice(0), slice(40), slice(120, None), slice(30, 50)], ids=str)
def test_prefill(place, llama, padding):
    mask = torch.ones_like(ids := tokens(place.device))
    mask[1, padding] = 0
    assert_as_good(*(model(ids, attention_mask=mask).logits[mask.bool()] for model in llama))


@pytest.mark.parametrize("padding", [0, 40])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation(place, llama, padding, cache):
    mask = torch.ones_like(ids := tokens(place.device))
    mask[1, :padding] = 0
    generate_alike(llama, ids, mask, cache_implementation=cache, disable_compile=True)


def documents(device, *lengths):
    """Positions that start again at each document, and the same as flash-attn's cumulative lengths."""
    starts = torch.tensor([0, *lengths], device=device).cumsum(0).int()
    keywords = {
        "cu_seq_lens_q": starts,
        "cu_seq_lens_k": starts,
        "max_length_q": max(lengths),
        "max_length_k": max(lengths),
    }
    return torch.cat([torch.arange(length, device=device) for length in lengths])[None], keywords


@pytest.mark.parametrize("told_by", ["positions", "keywords", "both"])
def test_packed_documents_are_kept_apart(place, llama, told_by):
    ids = tokens(place.device, 24)[:1]
    positions, keywords = documents(place.device, 10, 14)
    # Transformers looks for documents in the positions only when there is no cache.
    options = {"use_cache": told_by == "keywords", **({} if told_by == "positions" else keywords)}
    apart = [torch.cat([model(part).logits for part in ids.split([10, 14], 1)], 1) for model in llama[1:]]
    assert_as_good(llama[0](ids, position_ids=positions, **options).logits, *apart)


def test_a_float32_model_under_autocast(place, llama):
    ids = tokens(place.device, 24)
    with torch.autocast(place.device, torch.bfloat16):
        ours, baseline = (model.float()(ids).logits for model in llama[:2])
    assert_as_good(ours, baseline, llama[2](ids).logits)
    with pytest.raises(ValueError, match=r"fmhatune.*float32"):
        llama[0](ids)


def compiled(model, **options):
    """Through every step but the generation of code, which would take a minute."""
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend="aot_eager", **options)


def test_one_compiled_graph_serves_every_padding(place, llama):
    ids, whole = tokens(place.device, 24), compiled(llama[0])
    for padding, stance in (
        (slice(0), "default"),
        (slice(5), "fail_on_recompile"),
        (slice(9, 12), "fail_on_recompile"),
    ):
        mask = torch.ones_like(ids)
        mask[1, padding] = 0
        with torch.compiler.set_stance(stance):
            assert torch.equal(whole(ids, attention_mask=mask).logits, llama[0](ids, attention_mask=mask).logits)


def test_compiled_without_a_cache_and_for_any_length(place, llama):
    whole = compiled(llama[0], dynamic=True)
    for lengths in ((24,), (10, 21)):
        ids, (positions, _) = tokens(place.device, sum(lengths)), documents(place.device, *lengths)
        options = {"position_ids": positions, "use_cache": False}
        assert torch.equal(whole(ids, **options).logits, llama[0](ids, **options).logits)


def test_generation_with_a_compiled_step(place, llama):
    """On a GPU this is Transformers' own default for a static cache, with Inductor and CUDA graphs."""
    mask = torch.ones_like(ids := tokens(place.device, 24))
    mask[1, :5] = 0
    if place.device == "cpu":
        llama[0].forward = compiled(llama[0].forward)
    generate_alike(llama, ids, mask, cache_implementation="static")


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"temperature_per_head": 0}, "keyword temperature_per_head is unknown"),
        ({"indices": torch.zeros(2, 8, 4)}, "sparse selection"),
        ({"output_attentions": True}, "output_attentions"),
        ({"attention_mask": torch.ones(2, 1, 8, 8, dtype=torch.bool)}, "arbitrary mask"),
        ({"attention_mask": torch.ones(2, 5)}, "covers 5 of the 8 keys"),
        ({"cu_seq_lens_q": torch.tensor([0, 16])}, "must both be given"),
        (documents("cpu", 3, 4)[1], "must rise from 0 to the 16 tokens"),
    ],
)
@torch.no_grad()
def test_what_might_change_the_result_is_refused_by_name(keywords, cause):
    fmhatune.register_transformers()
    model = models(transformers.LlamaConfig(**SMALL), "cpu")[0]
    with pytest.raises(ValueError, match=f"fmhatune.*{cause}"):
        model(tokens("cpu", 8), ignored=None, **keywords)


@pytest.mark.parametrize("padding", [0, 5])
@pytest.mark.parametrize(("model_type", "cause"), [("bloom", "the mask itself"), ("gpt_neo", "classes of its own")])
@torch.no_grad()
def test_a_model_that_computes_attention_itself_is_refused(model_type, cause, padding):
    fmhatune.register_transformers()
    mask = torch.ones_like(ids := tokens("cpu", 24))
    mask[1, :padding] = 0
    with pytest.raises(ValueError, match=f"fmhatune.*{cause}"):
        tiny_model(tiny_config(model_type, "CausalLM"), "CausalLM", "fmhatune")(ids, attention_mask=mask)


@pytest.mark.dsl
@pytest.mark.usefixtures("emulated_card")
class TestOtherMasks:
    @pytest.fixture(autouse=True)
    def registered(self):
        fmhatune.register_transformers()
        with torch.no_grad():
            yield

    def test_the_mask_goes_before_the_module(self):
        three = models(tiny_config("bart", "Seq2SeqLM"), "cpu", "eager", "Seq2SeqLM")
        for module in three[0].modules():
            if hasattr(module, "is_causal"):
                module.is_causal = not module.is_causal
        ids = tokens("cpu", 24)
        assert_as_good(*(model(ids, decoder_input_ids=ids[:, :19]).logits for model in three))

    def test_a_two_sided_window(self):
        three = models(transformers.ModernBertConfig(**SMALL, local_attention=8), "cpu", head="MaskedLM")
        assert_as_good(*(model(tokens("cpu", 24)).logits for model in three))

    def test_a_mask_that_is_built_and_never_used(self):
        three = models(transformers.Gemma3TextConfig(**SMALL, head_dim=64, layer_types=["full_attention"] * 2), "cpu")
        three[0].config.sliding_window = 2
        mask = torch.ones_like(ids := tokens("cpu", 24))
        mask[1, 9:12] = 0  # which that window could not take
        assert_as_good(*(model(ids, attention_mask=mask).logits[mask.bool()] for model in three))

    def test_sinks(self):
        config = tiny_config("gpt_oss", "CausalLM")
        config.layer_types = ["full_attention"] * config.num_hidden_layers
        three = models(config, "cpu", "eager")
        assert_as_good(*(model(tokens("cpu", 24)).logits for model in three))

    def test_a_smaller_head_size_of_v(self):
        config = tiny_config("deepseek_v3", "CausalLM")
        config.v_head_dim = 32
        assert_as_good(*(model(tokens("cpu", 24)).logits for model in models(config, "cpu")))

    @pytest.mark.slow
    def test_a_sliding_window_compiles_whole(self):
        three = models(transformers.MistralConfig(**SMALL, sliding_window=7), "cpu")
        assert_as_good(*(model(tokens("cpu", 24)).logits for model in (compiled(three[0]), *three[1:])))

    def test_a_sliding_window_and_a_soft_cap(self):
        extras = {"sliding_window": 37, "layer_types": ["sliding_attention"] * 2, "attn_logit_softcapping": 1.0}
        three = models(transformers.Gemma2Config(**SMALL, **extras, head_dim=128), "cpu", "eager")
        ids = tokens("cpu", 90)
        assert_as_good(*(model(ids).logits for model in three))
        generate_alike(three, ids, torch.ones_like(ids))
