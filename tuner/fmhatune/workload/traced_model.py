"""The attention of a model that Transformers knows, found by running the model without weights.

The model runs on the same attention function as a deployed one, with a recorder in the kernels' place. So the problems
are those that deployment will ask for, and what deployment would refuse is refused now.
"""

import importlib
import json
import re
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import huggingface_hub.constants
import torch
import transformers
from torch import Tensor

from fmhatune.operations.forward.arguments import head_fields
from fmhatune.runtime.hugging_face.masks import Description, Mask, evaluate, make_mask
from fmhatune.runtime.hugging_face.refusals import OwnAttention, Refusal
from fmhatune.runtime.hugging_face.registry import register
from fmhatune.runtime.operator import Attention
from fmhatune.workload.layers import Reading, shape_unknown
from fmhatune.workload.weightless import Weightless

_IMPLEMENTATION = "fmhatune_recorder"
_TOKENS = 16
_FAR = 2**20 + 1  # A position beyond any window, and at the edge of no chunk.
_CHUNKED = "it needs chunked attention, for which there is no problem to tune"
_TELLTALE_NAMES = {
    "alibi": "ALiBi",
    "indexer": "a sparse selection of keys",
    "rel(ative)?_(attention_bias|pos|emb)|position_bias": "a position bias",
}


class _Recorder(Attention):
    """Counts the calls of each kind, as the fields of a problem."""

    def __init__(self) -> None:
        self.calls: Counter[tuple[tuple[str, Any], ...]] = Counter()

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, *_: Any, **options: Any) -> Tensor:
        vectors = {name: value for name, value in options.items() if isinstance(value, Tensor)}
        parts = head_fields({"q": q, "k": k, "v": v, **vectors})
        parts |= {name: options[name] for name in ("causal", "window", "softcap")}
        self.calls[tuple(parts.items())] += 1
        return q.new_zeros((*q.shape[:3], v.shape[3]))

    def varlen(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(_CHUNKED)


def _mask_of_a_long_text(**request: Any) -> Mask:
    """A few tokens do not show a window's width. So a model's own mask function is asked about two distant queries."""
    del request["kernels"]  # The recorder takes no cache.
    mask = make_mask(**request)
    if mask.description is None or mask.description.spans is None:
        return mask
    try:
        spans = evaluate(request["mask_function"], 1, 2, 2 * _FAR, _FAR, use_vmap=request.get("use_vmap", False))
    except (IndexError, RuntimeError):  # It looks each token up in a table, as for the tokens of an image.
        return mask
    reaches = set()
    for position, (first, count) in enumerate(spans[:, 0].T.tolist(), _FAR):
        if first < 0 or not count:
            return mask
        stop = first + count
        reaches.add((position - first if first else -1, stop - 1 - position if stop < 2 * _FAR else -1))
    if len(reaches) > 1:
        raise Refusal(_CHUNKED)
    left, right = reaches.pop()
    mask.description = Description(right == 0, None if left < 0 and right <= 0 else (left, right))
    return mask


@contextmanager
def _offline_and_quiet() -> Iterator[None]:
    """Some configs would fetch another from the Hub. Warnings about weights and speed do not apply here."""
    was_offline, verbosity = huggingface_hub.constants.HF_HUB_OFFLINE, transformers.logging.get_verbosity()
    huggingface_hub.constants.HF_HUB_OFFLINE = True
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            yield
    finally:
        huggingface_hub.constants.HF_HUB_OFFLINE = was_offline
        transformers.logging.set_verbosity(verbosity)


def _config(values: dict[str, Any]) -> Any:
    """Loads it as `from_pretrained` would, but from a folder with no code in it, whatever its `auto_map` says."""
    values = {key: value for key, value in values.items() if key not in ("dtype", "torch_dtype")}
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(values))
        return transformers.AutoConfig.from_pretrained(folder, local_files_only=True, trust_remote_code=False)


def _model_class(config: Any) -> Any:
    """The class that the config names, or else its type's base model, or else any that takes this config."""
    package = importlib.import_module(type(config).__module__.rpartition(".")[0])
    names = [name for name in dir(package) if re.search("Model|For[A-Z]|coder$", name) and "PreTrained" not in name]
    suitable = [name for name in names if getattr(getattr(package, name), "config_class", None) is type(config)]
    for name in config.architectures or ():
        if name in suitable:
            return getattr(package, name)
    if type(config) in transformers.MODEL_MAPPING:
        base = transformers.MODEL_MAPPING[type(config)]
        return base[0] if isinstance(base, tuple) else base
    return getattr(package, suitable[0]) if suitable else None


def _build(config: Any) -> Any:
    """A multimodal model is represented by its language model, unless that is the decoder of its encoder."""
    while not config.is_encoder_decoder and (text := config.get_text_config()) is not config and _model_class(text):
        config = text
    if (model_class := _model_class(config)) is None:
        raise LookupError("it has no model class")
    config._attn_implementation = _IMPLEMENTATION
    config._experts_implementation = "eager"
    config.output_attentions = config.use_cache = False
    with torch.device("meta"):
        return model_class(config).eval()


def _inputs(model: Any) -> dict[str, Tensor]:
    """The least that the model takes: a few tokens, an image or a sound."""
    config, tokens = model.config, torch.full((1, _TOKENS), 3)
    inputs = {"decoder_input_ids": tokens} if config.is_encoder_decoder else {}
    name = model.main_input_name
    if name in ("pixel_values", "pixel_values_videos"):
        size = getattr(config, "image_size", 224)
        frames = [config.num_frames] if hasattr(config, "num_frames") else []
        shape = [*frames, getattr(config, "num_channels", 3), *([size] * 2 if isinstance(size, int) else size)]
    elif name == "input_features" and hasattr(config, "max_source_positions"):
        shape = [config.num_mel_bins, 2 * config.max_source_positions]
    elif name == "input_values":
        shape = [config.max_length, config.num_mel_bins] if hasattr(config, "num_mel_bins") else [16000]
    else:
        return {**inputs, "input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    return {**inputs, name: torch.empty(1, *shape, device="meta")}


def _refuse_by_names(model: Any) -> None:
    """Where a model computes attention itself, only the names of its parts tell what it does to the scores."""
    names = [name for module in model.modules() for name in vars(type(module))]
    names += [name for name, _ in model.named_parameters()]
    for pattern, feature in _TELLTALE_NAMES.items():
        if any(re.search(pattern, name) for name in names):
            raise Refusal(f"it needs {feature}")


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:240]


def knows(model_type: str) -> bool:
    return model_type in transformers.CONFIG_MAPPING


def trace(values: dict[str, Any]) -> Reading:
    """Each kind of attention call in one forward pass."""
    recorder, model = _Recorder(), None
    register(_IMPLEMENTATION, recorder, _mask_of_a_long_text)
    with _offline_and_quiet():
        try:
            config = _config(values)
        except Exception as error:  # Each config class checks its fields in its own way.
            return shape_unknown(f"Transformers rejects it ({_one_line(error)})")
        try:
            model = _build(config)
            with Weightless():
                model(**_inputs(model))
        except OwnAttention:
            recorder.calls.clear()
        except Refusal:
            raise
        except Exception as error:  # It may need another package, another kind of input, or real values.
            if model is not None and not recorder.calls:
                _refuse_by_names(model)
            return shape_unknown(f"Transformers cannot run it without weights ({_one_line(error)})")
    if not recorder.calls:
        if model is not None:
            _refuse_by_names(model)
        return shape_unknown(
            "the model has no attention, or computes it in its own code, which Transformers cannot hand over"
        )
    return Reading([(dict(parts), count / recorder.calls.total()) for parts, count in recorder.calls.items()])
