"""What `--model` makes of a config, with Transformers and without it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from fmhatune.errors import UsageError
from fmhatune.workload.mix import mix_of
from fmhatune.workload.model import read_model
from fmhatune_kernels.problem import Problem

SHAPE = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA = {**SHAPE, "torch_dtype": "bfloat16"}
FEW_LAYERS = {**LLAMA, "num_hidden_layers": 2}


def gemma3(**text):
    common = {
        "model_type": "gemma3_text",
        "sliding_window": 1024,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
    }
    outer = {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3", "torch_dtype": "bfloat16"}
    return {**outer, "text_config": {**common, **text}}


GEMMA3_12B = gemma3(hidden_size=3840, num_attention_heads=16, num_key_value_heads=8, num_hidden_layers=48)
GEMMA3_4B = gemma3(hidden_size=2560, num_hidden_layers=34)
BASE = {"hidden_size": 768, "num_attention_heads": 12}
DINOV2 = {"architectures": ["Dinov2Model"], "model_type": "dinov2", **BASE}
MODERNBERT = {
    **BASE,
    "architectures": ["ModernBertForMaskedLM"],
    "model_type": "modernbert",
    "num_hidden_layers": 22,
    "global_attn_every_n_layers": 3,
    "local_attention": 128,
    "torch_dtype": "float32",
}
CHATGLM3 = {
    "model_type": "chatglm",
    "architectures": ["ChatGLMModel"],
    "hidden_size": 4096,
    "kv_channels": 128,
    "multi_query_attention": True,
    "multi_query_group_num": 2,
    "num_attention_heads": 32,
    "torch_dtype": "float16",
}
BLOOM = {"architectures": ["BloomForCausalLM"], "model_type": "bloom", "hidden_size": 1024, "n_head": 16, "n_layer": 24}
FLUX = {"_class_name": "FluxTransformer2DModel", "attention_head_dim": 128, "num_attention_heads": 24, "patch_size": 1}


def saved(config):
    Path("config.json").write_text(json.dumps(config))
    return Path("config.json")


def model(config):
    return mix_of({"seq": [8192]}, model=saved(config))


def decoder(hd=128, heads=32, kv_heads=8, **parts):
    return Problem.of(hd, 8192, heads=heads, kv_heads=kv_heads, **{"causal": True, **parts})


def encoder(hd=64, heads=12, **parts):
    return decoder(hd, heads, heads, causal=False, **parts)


@pytest.fixture
def with_transformers():
    pytest.importorskip("transformers")


@pytest.fixture
def without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (GEMMA3_12B, {decoder(256, 16, window=(1023, 0)): 40 / 48, decoder(256, 16): 8 / 48}),
        (GEMMA3_4B, {decoder(256, 8, 4, window=(1023, 0)): 29 / 34, decoder(256, 8, 4): 5 / 34}),
        (MODERNBERT, {encoder(window=(64, 64)): 14 / 22, encoder(): 8 / 22}),
        (DINOV2, {encoder(): 1}),
        (CHATGLM3, {decoder(kv_heads=2, dtype="fp16"): 1}),
        (
            {**FEW_LAYERS, "model_type": "gemma2", "sliding_window": 512},
            {decoder(256, window=(511, 0), softcap=50): 0.5, decoder(256, softcap=50): 0.5},
        ),
        ({**FEW_LAYERS, "model_type": "roberta"}, {encoder(128, 32): 1}),
        ({**FEW_LAYERS, "model_type": "mixtral"}, {decoder(): 1}),
        (
            {
                **FEW_LAYERS,
                "model_type": "mistral",
                "layer_types": ["sliding_attention", "full_attention"],
                "head_dim": 128,
            },
            {decoder(window=(4095, 0)): 0.5, decoder(): 0.5},
        ),
        ({"model_type": "qwen3_next", "num_hidden_layers": 4}, {decoder(256, 16, 2): 1}),
        (
            {"model_type": "gpt_oss", "num_hidden_layers": 2},
            {decoder(64, 64, sinks=True, window=(127, 0)): 0.5, decoder(64, 64, sinks=True): 0.5},
        ),
        ({"model_type": "deepseek_v3", "num_hidden_layers": 4}, {decoder(192, 128, 128, hd_v=128): 1}),
        ({"model_type": "whisper"}, {encoder(heads=6): 2 / 3, decoder(64, 6, 6): 1 / 3}),
        ({"model_type": "wav2vec2", "num_hidden_layers": 2}, {encoder(): 1}),
        ({"model_type": "remote_vlm", "llm_config": {**FEW_LAYERS, "model_type": "qwen3"}}, {decoder(): 1}),
        (
            {
                "model_type": "gemma3_text",
                "num_hidden_layers": 6,
                "sliding_window": 512,
                "use_bidirectional_attention": True,
            },
            {decoder(256, 8, 4, causal=False, window=(256, 256)): 5 / 6, decoder(256, 8, 4, causal=False): 1 / 6},
        ),
    ],
    ids=lambda value: value.get("model_type", ""),
)
def test_transformers_fills_in_what_a_config_leaves_out(with_transformers, config, expected):
    assert model(config) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (BLOOM, "ALiBi"),
        ({"model_type": "mpt"}, "ALiBi"),
        ({"model_type": "falcon", "alibi": True}, "ALiBi"),
        ({"model_type": "t5"}, "position bias"),
        ({"model_type": "mpnet"}, "position bias"),
        ({"model_type": "deepseek_v32", "num_hidden_layers": 2}, "sparse selection"),
        ({"model_type": "llama4_text", "num_hidden_layers": 2}, "chunked attention"),
        ({"model_type": "llama", "num_hidden_layers": 10**9}, "num_hidden_layers is over"),
    ],
)
def test_no_flag_lets_through_what_cannot_be_computed(with_transformers, config, cause):
    with pytest.raises(UsageError, match=f"^config.json: .*{cause}"):
        read_model(saved(config), ["hd", "heads", "kv_heads", "causal", "window"])


def assert_asks_for_flags_that_work(config, cause):
    with pytest.raises(UsageError, match=cause) as raised:
        model(config)
    assert "\n" not in str(raised.value)
    answers = {"hd": 64, "heads": 32, "kv_heads": 2, "causal": False, "window": (9, 0), "dtype": "fp16"}
    flags = {name: [value] for name, value in answers.items() if f"--{name.replace('_', '-')}" in str(raised.value)}
    problems = mix_of({"seq": [8192], **flags}, model=saved(config))
    assert all(getattr(problem, name) == answers[name] for problem in problems for name in flags)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (FLUX, "give --hd, --causal or --no-causal$"),
        ({}, "no num_attention_heads"),
        ({**LLAMA, "torch_dtype": "float8_e4m3fn"}, "float8.*--dtype"),
        ({"hidden_size": 4096, "num_attention_heads": 32, "num_query_groups": 4}, "num_query_groups.*--kv-heads"),
        ({**LLAMA, "layer_types": ["full_attention", "strided"]}, "strided.*--window"),
        ({"model_type": "xglm", "num_layers": 2}, "in its own code"),
        ({"model_type": "llama", "hidden_size": "4096"}, "Transformers rejects it .*hidden_size"),
    ],
)
def test_a_doubt_names_the_flags_that_settle_it(with_transformers, config, cause):
    assert_asks_for_flags_that_work(config, cause)


@pytest.mark.parametrize(
    "config", [GEMMA3_12B, GEMMA3_4B, MODERNBERT, DINOV2, {**LLAMA, "model_type": "gemma2", "sliding_window": 8}]
)
def test_without_transformers_a_doubt_also_names_the_extra(without_transformers, config):
    assert_asks_for_flags_that_work(config, r"install 'fmhatune\[transformers\]', or give --")


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (LLAMA, {decoder(): 1}),
        ({**LLAMA, "model_type": "llama", "architectures": ["LlamaForCausalLM"]}, {decoder(): 1}),
        ({**LLAMA, "head_dim": 96, "dtype": "float16"}, {decoder(96, dtype="fp16"): 1}),
        ({**LLAMA, "head_dim": None, "num_key_value_heads": None, "sliding_window": None}, {decoder(kv_heads=32): 1}),
        ({**LLAMA, "sliding_window": 4096}, {decoder(window=(4095, 0)): 1}),
        ({**LLAMA, "model_type": "mistral", "sliding_window": 4096}, {decoder(window=(4095, 0)): 1}),
        ({**LLAMA, "sliding_window": 4096, "use_sliding_window": False}, {decoder(): 1}),
        (
            {**LLAMA, "sliding_window": 512, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]},
            {decoder(window=(511, 0)): 0.75, decoder(): 0.25},
        ),
        (
            {**LLAMA, "sliding_window": 512, "sliding_window_pattern": 2, "attn_logit_softcapping": 50.0},
            {decoder(window=(511, 0), softcap=50): 0.5, decoder(softcap=50): 0.5},
        ),
        (
            {"torch_dtype": "float16", "vision_config": {"num_heads": 4}, "text_config": SHAPE},
            {decoder(dtype="fp16"): 1},
        ),
        ({**BASE, "model_type": "roberta"}, {encoder(): 1}),
        ({"n_embd": 4096, "n_head": 32, "multi_query": True}, {decoder(kv_heads=1): 1}),
    ],
)
def test_a_config_that_spells_it_out_needs_no_transformers(without_transformers, config, expected):
    assert model(config) == expected


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ([], "no JSON object"),
        (BLOOM, "ALiBi"),
        ({**LLAMA, "position_embedding_type": "alibi"}, "ALiBi"),
        ({**LLAMA, "hidden_size": "4096"}, "hidden_size must be"),
        ({**LLAMA, "head_dim": 100}, "hd 100"),
        ({**LLAMA, "kv_lora_rank": 512}, "latent attention"),
        ({**LLAMA, "attention_chunk_size": 8192}, "chunked attention"),
    ],
)
def test_a_config_that_cannot_be_served(without_transformers, config, cause):
    with pytest.raises(UsageError, match=cause):
        model(config)


def test_a_configs_own_code_never_runs(with_transformers):
    Path("own.py").write_text("open('ran', 'w')")
    classes = {"auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    for model_type in ("llama", "own"):
        assert model({**FEW_LAYERS, **classes, "model_type": model_type}) == {decoder(): 1}
    assert not Path("ran").exists()


def test_a_config_with_no_type_loads_no_torch():
    code = f"import sys, pathlib, {read_model.__module__} as m; m.read_model(pathlib.Path('.')); print(*sys.modules)"
    saved(LLAMA)
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "transformers"} & set(loaded)
