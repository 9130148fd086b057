"""The attention of a model, from its Hugging Face config: by asking Transformers, or else from what is spelled out."""

from collections.abc import Collection, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fmhatune.errors import UsageError
from fmhatune.workload.files import parse_json, read_text
from fmhatune.workload.layers import Layers, Reading
from fmhatune.workload.plain_config import PlainConfig

_NESTS = ("text_config", "llm_config", "language_config", "thinker_config")
_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "bf16"}  # A float32 checkpoint is served in 16 bits.
_MOST_LAYERS = 1000  # Every layer is built, so a slip of the keyboard could take all the memory.
_FLAGS = {"causal": "--causal or --no-causal", "kv_heads": "--kv-heads", "dtype": "--dtype bf16 or fp16"}


def _nested(values: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The config, and then each one inside the last, down to the text config."""
    yield values
    if nest := next((name for name in _NESTS if isinstance(values.get(name), dict)), None):
        yield from _nested(values[nest])


def _check(values: dict[str, Any]) -> None:
    """Refuses what needs no model to be built: ALiBi, and an impossible depth."""
    for key, value in values.items():
        if (key.endswith("alibi") and value) or value == "alibi" or (key, value) == ("model_type", "bloom"):
            raise UsageError(f"it asks for ALiBi ({key}), which is not supported")
        if key.endswith(("layer", "layers")) and type(value) is int and value > _MOST_LAYERS:
            raise UsageError(f"{key} is over the limit of {_MOST_LAYERS:,}")


def _read(configs: list[dict[str, Any]]) -> tuple[Reading, bool]:
    """With whether Transformers might settle its doubts, if it were installed."""
    typed = [values for values in configs if isinstance(values.get("model_type"), str)]
    unasked = bool(typed) and find_spec("transformers") is None
    if typed and not unasked:
        from fmhatune.workload import traced_model  # It takes seconds to import, with torch.

        for values in typed:
            if traced_model.knows(values["model_type"]):
                return traced_model.trace(values), False
    return PlainConfig(configs[-1], configs[0], has_defaults=unasked).read(), unasked


def _layers(values: Any, given: Collection[str]) -> Layers:
    if not isinstance(values, dict):
        raise UsageError("it holds no JSON object, as a model's config does")
    configs = list(_nested(values))
    for config in configs:
        _check(config)
    reading, unasked = _read(configs)

    stated = (config.get("dtype") or config.get("torch_dtype") for config in reversed(configs))
    name = str(next(filter(None, stated), "bfloat16")).removeprefix("torch.")
    doubts = dict(reading.doubts)
    if name not in _DTYPES:
        doubts["dtype"] = f"dtype {name!r} is not supported"
    if missing := [field for field in doubts if field not in given]:
        flags = ", ".join(_FLAGS.get(field, f"--{field}") for field in missing)
        install = "install 'fmhatune[transformers]', or " if unasked and reading.doubts else ""
        raise UsageError(f"{doubts[missing[0]]}: {install}give {flags}")
    return [({**parts, "dtype": _DTYPES.get(name)}, share) for parts, share in reading.layers]


def read_model(path: Path, given: Collection[str] = ()) -> Layers:
    """Each kind of attention layer, with its share of the layers.

    `given` names the problem's fields that come from elsewhere, about which the config may leave a doubt.
    """
    path = path / "config.json" if path.is_dir() else path
    values = parse_json(path, read_text(path))
    try:
        return _layers(values, given)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
