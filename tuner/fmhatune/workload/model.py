"""The attention of a model, from its Hugging Face config."""

from collections import Counter
from pathlib import Path
from typing import Any

from fmhatune.errors import UsageError
from fmhatune.workload.files import parse_json, read_text

Parts = dict[str, Any]

_NESTS = ("text_config", "llm_config", "language_config", "thinker_config")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_head_kv")
_WIDTH = ("hidden_size", "n_embd", "d_model", "dim")
_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "bf16"}  # A float32 checkpoint is served in 16 bits.
_DECODERS = ("CausalLM", "LMHead", "ConditionalGeneration")
_ENCODERS = ("bert", "electra", "vit", "mpnet")
_REFUSED = {"kv_lora_rank": "latent attention", "alibi": "ALiBi", "attention_chunk_size": "chunked attention"}


class _Config:
    """A nested text config, which inherits its type from those around it."""

    def __init__(self, path: Path, values: Any) -> None:
        if not isinstance(values, dict):
            raise UsageError(f"{path} is not a model's config: it holds no JSON object")
        self.path, self.values, self.dtype = path, values, None
        self.architectures = values.get("architectures")
        while True:
            self.dtype = self.values.get("dtype") or self.values.get("torch_dtype") or self.dtype
            if not (nest := next((name for name in _NESTS if isinstance(self.values.get(name), dict)), None)):
                return
            self.values = self.values[nest]

    def size(self, *names: str, least: int = 1) -> int | None:
        for name in names:
            if (value := self.values.get(name)) is not None:
                if type(value) is not int or value < least:
                    raise UsageError(f"{self.path}: {name} must be a whole number of {least} or more, not {value!r}")
                return value
        return None

    def needed(self, *names: str) -> int:
        if (value := self.size(*names)) is None:
            raise UsageError(f"{self.path} has no {names[0]}: give the shape by flags instead")
        return value


def _is_causal(config: _Config) -> bool:
    values = config.values
    if values.get("is_causal") is False or values.get("use_bidirectional_attention") is True:
        return False
    decoder = values.get("is_decoder") or any(word in str(config.architectures) for word in _DECODERS)
    return bool(decoder) or not any(word in str(values.get("model_type")) for word in _ENCODERS)


def _share_of_sliding_layers(config: _Config) -> float:
    values, layers = config.values, config.size("num_hidden_layers")
    if isinstance(types := values.get("layer_types"), list):
        counts = Counter(map(str, types))
        return counts["sliding_attention"] / max(counts["sliding_attention"] + counts["full_attention"], 1)
    if values.get("use_sliding_window") is False:
        return 0
    if values.get("use_sliding_window") and layers and (full := config.size("max_window_layers", least=0)):
        return max(layers - full, 0) / layers
    if period := config.size("sliding_window_pattern") or (2 if values.get("model_type") == "gemma2" else None):
        return 1 - 1 / period
    return 1


def _common(config: _Config, dtype_given: bool) -> Parts:
    values, heads = config.values, config.needed(*_HEADS)
    if not (hd := config.size("head_dim", "d_kv", "kv_channels")):
        hd, left_over = divmod(width := config.needed(*_WIDTH), heads)
        if left_over:
            raise UsageError(f"{config.path}: hidden_size {width} is no multiple of num_attention_heads {heads}")
    one_kv_head = values.get("multi_query") and not values.get("new_decoder_architecture")
    dtype = _DTYPES.get(str(config.dtype or "bfloat16").removeprefix("torch."))
    if not (dtype or dtype_given):
        raise UsageError(f"{config.path}: dtype {config.dtype!r} is not supported: give --dtype bf16 or fp16")
    kv_heads = 1 if one_kv_head else config.size(*_KV_HEADS) or heads
    extras = {"causal": _is_causal(config), "softcap": values.get("attn_logit_softcapping")}
    return {"hd": hd, "heads": heads, "kv_heads": kv_heads, "dtype": dtype, **extras}


def read_model(path: Path, dtype_given: bool = False) -> list[tuple[Parts, float]]:
    """Each kind of attention layer, with its share of the layers."""
    path = path / "config.json" if path.is_dir() else path
    config = _Config(path, parse_json(path, read_text(path)))
    for key, what in _REFUSED.items():
        if config.values.get(key):
            raise UsageError(f"{path} asks for {what} ({key}), which is not supported")
    common, keys = _common(config, dtype_given), config.size("sliding_window", least=0)
    if not keys:
        return [(common, 1.0)]
    share = _share_of_sliding_layers(config)
    # A sliding window counts the query's own key.
    kinds = [({**common, "window": (keys - 1, keys - 1)}, share), (common, 1 - share)]
    return [(parts, float(weight)) for parts, weight in kinds if weight]
