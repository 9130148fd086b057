"""Every text model type in Transformers, as a tiny model with random weights and heads of 64."""

import copy
import dataclasses

import torch
import transformers
from transformers.models.auto import modeling_auto

# Each kind of head, by its Auto class, with the model types that have it.
HEADS = {
    "CausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "MaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "Seq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
_WITH_A_LANGUAGE_HEAD = {model_type for types in HEADS.values() for model_type in types}
SUBJECTS = [(model_type, head) for head, types in HEADS.items() for model_type in types] + [
    (model_type, "SequenceClassification")
    for model_type in modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    if model_type not in _WITH_A_LANGUAGE_HEAD
]
VOCABULARY, WINDOW, MOST_PARAMETERS = 100, 8, 60 * 10**6

_LAYERS = "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers depth"
_SIZES = {
    1: "n_group topk_group first_k_dense_replace mamba_n_groups n_groups",
    2: _LAYERS
    + """ num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads decoder_attention_heads
    num_encoder_layers num_encoder_attention_heads num_decoder_attention_heads swa_num_attention_heads
    num_experts num_local_experts n_routed_experts moe_num_experts num_experts_per_tok num_experts_per_token moe_k
    moe_topk moe_top_k top_k_experts linear_num_key_heads linear_num_value_heads linear_num_heads""",
    WINDOW: "sliding_window sliding_window_size attention_window_size attention_chunk_size window_size local_attention",
    16: "mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size",
    32: """qk_rope_head_dim qk_nope_head_dim rotary_dim linear_head_dim linear_key_head_dim linear_value_head_dim
     kv_lora_rank q_lora_rank""",
    64: """head_dim d_kv d_head kv_channels v_head_dim qk_head_dim global_head_dim swa_head_dim attention_head_dim
    intermediate_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size ffn_hidden_size
    intermediate_size_mlp expert_ffn_hidden_size ffn_dim encoder_ffn_dim decoder_ffn_dim d_ff dff n_inner d_inner
    dense_intermediate_size hidden_size_per_layer_input""",
    128: "hidden_size n_embd d_model dim embed_dim emb_dim embedding_size word_embed_proj_dim lru_width",
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size src_vocab_size tgt_vocab_size",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}

# These are set even where the default is None, with which some models cannot be built.
_NEEDED = {"head_dim", "vocab_size", "n_routed_experts", "num_experts_per_tok"}

_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_MAMBA = {"mamba_n_heads": 4}
_SHARED_KV = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
}
_GEMMA4 = {**_SHARED_KV, "global_head_dim": 64}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 64, "indexer_budget": 8}
# What the rules above get wrong for a type of config.
_SPECIAL = {
    "bamba": {**_MAMBA, "attn_layer_indices": [0]},
    "blt": {"num_hidden_layers": 2, "encoder_hash_byte_group_vocab": 64},
    "blt_local_encoder": {"hidden_size_global": 128},
    "blt_local_decoder": {"hidden_size_global": 128},
    "codegen": {"n_head": 4, "n_embd": 256},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {**_ROPE, "mrope_section": [8, 12, 12]}}},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 128, "moe_top_k": 4},
    },
    "dory": {"n_input_layers": 1, "n_output_layers": 1, "num_hidden_layers": 4, "layer_types": None},
    "dots1": {"n_shared_experts": 1},
    "esm": {"pad_token_id": 0},
    "gemma3n_text": {**_SHARED_KV, "intermediate_size": 64},
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {**_MAMBA, "layer_types": ["attention", "mamba"], "num_hidden_layers": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 0},
    "kolibri1_1": {"index_num_heads": 2},
    "layoutlmv3": {"coordinate_size": 16, "shape_size": 32},
    "lfm2_moe": {"layer_types": ["full_attention", "conv"], "num_dense_layers": 1},
    "lilt": {"hidden_size": 384, "num_attention_heads": 6},
    "longcat_flash": {"head_dim": 32, "zero_expert_num": 0, "num_layers": 1},
    "luke": {"entity_vocab_size": 8},
    "mamba2": {"num_heads": 4},
    "nemotron": {"num_key_value_heads": 1},
    "neomme": {"per_layer_config": {1: {"sliding_window": None}, 2: {"sliding_window": 12}}},
    "perceiver": {"d_latents": 128, "num_self_attends_per_block": 1},
    "phimoe": {"router_jitter_noise": 0.0},
    "qwen4_exp_text": {**_INDEXER, "indexer_compress_ratio": 2},
    "recurrent_gemma": {"block_types": ["attention", "recurrent"]},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"], "is_decoder": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]},
    "zamba2": {"layers_block_type": ["hybrid", "mamba"], "hidden_size": 64},
    "zaya": {"num_experts_per_tok": 1, "num_experts": 1},
}


def _shrunk(config):
    """The arguments for a small config of this one's class. It keeps a layer of each type."""
    stored = config.to_dict()
    values = {
        field.name: stored.get(config.attribute_map.get(field.name, field.name)) for field in dataclasses.fields(config)
    }
    small = {}
    for name, value in values.items():
        if name in config.sub_configs and value is not None:
            small[name] = {"model_type": value["model_type"], **_shrunk(getattr(config, name))}
        elif name in _SMALL and (type(value) is int or name in _NEEDED):
            small[name] = _SMALL[name]
        elif name.endswith("num_key_value_heads") and value:
            small[name] = 1 if value < stored.get("num_attention_heads", 0) else 2
        elif name.endswith(("token_id", "token_index")) and type(value) is int:
            small[name] = value if value < 3 else 0 if "pad" in name else 2
    if types := list(dict.fromkeys(values.get("layer_types") or ())):
        small["layer_types"] = [*types, types[0]]  # So a layer of another type also follows attention.
        small |= {name: len(small["layer_types"]) for name in _LAYERS.split() if name in small}
    return small | copy.deepcopy(_SPECIAL.get(config.model_type, {}))


def tiny_config(model_type, head):
    config_class = transformers.CONFIG_MAPPING[model_type]
    config = config_class(**_shrunk(config_class()))
    if head == "CausalLM" and hasattr(config, "is_decoder"):
        config.is_decoder = True
    config.architectures = [HEADS.get(head, modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES)[model_type]]
    return config


def tiny_model(config, head, implementation):
    """In float32. The same config always gives the same weights, large enough for attention to matter."""
    auto = getattr(transformers, f"AutoModelFor{head}")
    with torch.device("meta"):
        parameters = auto.from_config(copy.deepcopy(config), attn_implementation=implementation).num_parameters()
    if parameters > MOST_PARAMETERS:
        raise MemoryError(f"it still has {parameters:,} parameters")
    torch.manual_seed(0)
    model = auto.from_config(copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32)
    for parameter in model.parameters():
        if parameter.is_floating_point() and (parameter.ndim > 1 or not parameter.any()):
            torch.nn.init.normal_(parameter, std=0.06)
    return model.eval()
