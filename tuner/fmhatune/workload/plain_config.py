"""The attention of a model that Transformers cannot be asked about, as far as its config spells it out."""

import re
from collections import Counter
from typing import Any

from fmhatune.errors import UsageError
from fmhatune.workload.layers import Parts, Reading

_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_head_kv")
_HEAD_SIZE = ("head_dim", "d_kv", "kv_channels")
_WIDTH = ("hidden_size", "n_embd", "d_model", "dim")
_UNDERSTOOD = {
    *(*_KV_HEADS, *_HEAD_SIZE, "multi_query", "multi_query_attention", "multi_query_group_num"),
    *("sliding_window", "use_sliding_window", "max_window_layers", "sliding_window_pattern", "attn_logit_softcapping"),
}
# Any other key like these may overrule what has been understood.
_SUSPECT_KEYS = {
    "kv_heads": r"kv_(n_)?head|head_kv|key_value_head|(query|attention)_group|multi_query|attn_config|block_configs",
    "hd": r"(?<!mamba_)(?<!key_)(?<!value_)head_(dim|size)|d(im)?_head",
    "window": r"window|local_att|attention_types|attention_layers",
    "softcap": r"(attn|attention).*_(soft_?cap|cap)|max_attn_val",
    "hd_v": r"^v_head_dim",
    "sinks": r"sink",
}
_REFUSED_KEYS = {
    r"kv_lora_rank": "latent attention",
    r"attention_chunk_size": "chunked attention",
    r"relative_att|rel_pos|position_bias": "a position bias",
    r"index_topk|sparse_att|blocksparse": "a sparse selection of keys",
}
_DECODERS = ("CausalLM", "LMHead", "ConditionalGeneration")
_ENCODERS = ("bert", "electra", "vit")
_LAYERS_WITHOUT_SOFTMAX = {"linear_attention", "mamba", "conv"}
_WINDOW_IN_EVERY_LAYER = ("mistral", "mixtral", "phi3", "starcoder2")


class PlainConfig:
    """Reads the values of a text config. `outer` is the whole file, which they may be nested in.

    With `has_defaults`, the type may be one of Transformers', whose class could fill in what the file leaves out.
    """

    def __init__(self, values: dict[str, Any], outer: dict[str, Any], has_defaults: bool) -> None:
        self._values, self._outer, self._has_defaults = values, outer, has_defaults
        self._doubts: dict[str, str] = {}

    def read(self) -> Reading:
        for pattern, what in _REFUSED_KEYS.items():
            if key := self._key_like(pattern):
                raise UsageError(f"it asks for {what} ({key}), which is not supported")
        common = self._shape()
        common["causal"] = self._is_causal(grouped=common["kv_heads"] != common["heads"])
        common["softcap"] = self._values.get("attn_logit_softcapping")
        keys = self._size("sliding_window", least=0)
        share = self._share_of_sliding_layers() if keys else 0
        self._doubt_what_is_not_spelled_out()
        common = {name: value for name, value in common.items() if name not in self._doubts}
        if not (keys and share):
            return Reading([(common, 1.0)], self._doubts)
        sliding = {**common, "window": (keys - 1, keys - 1)}  # A sliding window counts the query's own key.
        kinds = [(sliding, float(share)), (common, 1.0 - share)]
        return Reading([kind for kind in kinds if kind[1]], self._doubts)

    def _doubt(self, reason: str, *fields: str) -> None:
        for field in fields:
            self._doubts.setdefault(field, reason)

    def _key_like(self, pattern: str) -> str | None:
        unread = (key for key, value in self._values.items() if value and key not in _UNDERSTOOD)
        return next((key for key in unread if re.search(pattern, key)), None)

    def _size(self, *names: str, least: int = 1) -> int | None:
        for name in names:
            if (value := self._values.get(name)) is not None:
                if type(value) is not int or value < least:
                    raise UsageError(f"{name} must be a whole number of {least} or more, not {value!r}")
                return value
        return None

    def _shape(self) -> Parts:
        heads, hd = self._size(*_HEADS), self._size(*_HEAD_SIZE)
        if not heads:
            self._doubt(f"it has no {_HEADS[0]}", "heads", *([] if hd else ["hd"]))
        elif not hd and (width := self._size(*_WIDTH)):
            hd, left_over = divmod(width, heads)
            if left_over:
                self._doubt(f"{_WIDTH[0]} {width} is no multiple of {_HEADS[0]} {heads}", "hd")
        elif not hd:
            self._doubt(f"it has no {_WIDTH[0]} or {_HEAD_SIZE[0]}", "hd")
        return {"hd": hd, "heads": heads, "kv_heads": self._kv_heads() or heads}

    def _kv_heads(self) -> int | None:
        if self._values.get("multi_query_attention"):
            return self._size("multi_query_group_num") or 1
        if self._values.get("multi_query") and not self._values.get("new_decoder_architecture"):
            return 1
        return self._size(*_KV_HEADS)

    def _is_causal(self, grouped: bool) -> bool:
        """Fewer KV heads than heads serve to shrink a decoder's cache, so they too are a sign of one."""
        values, classes = self._values, self._outer.get("architectures") or self._outer.get("_class_name")
        if values.get("is_causal") is False or values.get("use_bidirectional_attention") is True:
            return False
        if values.get("is_encoder_decoder"):
            self._doubt("it has both an encoder and a decoder", "causal")
        if values.get("is_decoder") or any(word in str(classes) for word in _DECODERS):
            return True
        if "MaskedLM" in str(classes) or any(word in str(values.get("model_type")) for word in _ENCODERS):
            return False
        if (classes and not grouped) or self._key_like("patch_size|image_size|mel_bins|conv_stride"):
            self._doubt("it does not say whether attention is causal", "causal")
        return True

    def _share_of_sliding_layers(self) -> float:
        values, layers = self._values, self._size("num_hidden_layers")
        if isinstance(types := values.get("layer_types"), list):
            counts = Counter(map(str, types))
            return counts["sliding_attention"] / max(counts["sliding_attention"] + counts["full_attention"], 1)
        if values.get("use_sliding_window") is False:
            return 0
        if values.get("use_sliding_window") and layers and (full := self._size("max_window_layers", least=0)):
            return max(layers - full, 0) / layers
        if period := self._size("sliding_window_pattern"):
            return 1 - 1 / period
        if self._has_defaults and values.get("model_type") not in _WINDOW_IN_EVERY_LAYER:
            self._doubt_defaults()
            self._doubt("it does not say which layers have the sliding window", "window")
        return 1

    def _doubt_defaults(self) -> None:
        for field, names in (("hd", _HEAD_SIZE), ("kv_heads", _KV_HEADS)):
            if not self._size(*names):
                self._doubt(f"it leaves {names[0]} to its class", field)

    def _doubt_what_is_not_spelled_out(self) -> None:
        for field, pattern in _SUSPECT_KEYS.items():
            if key := self._key_like(pattern):
                self._doubt(f"the meaning of {key} is not known", field)
        if isinstance(types := self._values.get("layer_types"), list):
            known = {"full_attention", "attention", *_LAYERS_WITHOUT_SOFTMAX}
            if self._values.get("sliding_window"):
                known.add("sliding_attention")
            if unknown := sorted(set(map(str, types)) - known):
                self._doubt(f"it does not say which keys a layer of {unknown[0]} sees", "window")
        if self._values.get("model_type") == "gpt_oss":
            self._doubt("its type has attention sinks, which no key shows", "sinks")
        if self._has_defaults and self._values is not self._outer:  # Transformers saves only a nested config's changes.
            self._doubt_defaults()
