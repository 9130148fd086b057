"""Has Transformers' continuous batching accept our attention function.

It takes only an implementation with "flash" in its name, gives a block table only to one whose name goes on to a 2 or a
3, and looks such a name up among its hub kernels. None of that has a registry. So each of our names gets a twin that
reads like flash-attn's, a model goes by the twin while its manager runs, and the look-up is answered here.
"""

import contextvars
from functools import cache, partial, wraps
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.generation.continuous_batching import ContinuousBatchingManager
from transformers.integrations import hub_kernels

from fmhatune.runtime.hugging_face.forward import forward
from fmhatune.runtime.hugging_face.kernels import IMPLEMENTATIONS
from fmhatune.runtime.hugging_face.refusals import OwnAttention, Refusal

_NAMES: dict[str, str] = {}  # by their twins
_CALLERS: dict[str, contextvars.Context] = {}  # of the last manager that was made for each name


def _twin_of(name: str) -> str:
    prefix = "paged|" if "paged|sdpa" in AttentionInterface() else ""  # Transformers 5.17 wants one.
    return f"{prefix}{name}_flash_3"


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _forward_for_caller(name: str, *args: Any, **kwargs: Any) -> Any:
    """A manager runs the model in a thread of its own, which must still see its caller's `fmhatune.emulating`."""
    return _CALLERS[name].copy().run(forward, name, *args, **kwargs)


def _called_directly(*_: Any, **__: Any) -> NoReturn:
    raise OwnAttention("it calls flash-attn's functions itself")


@cache
def _answer_kernel_lookups() -> None:
    """Transformers only asks which functions our kernel has, since its layers call `forward`."""
    original = hub_kernels.load_and_register_attn_kernel
    functions = ("flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache")

    @wraps(original)
    def load(implementation: str, *args: Any, **kwargs: Any) -> Any:
        if implementation in _NAMES or implementation in IMPLEMENTATIONS:
            return SimpleNamespace(**dict.fromkeys(functions, _called_directly))
        return original(implementation, *args, **kwargs)

    hub_kernels.load_and_register_attn_kernel = load


@cache
def _rename_while_batching() -> None:
    """The config is set directly, since `set_attn_implementation` gives some models a hub kernel for any flash name."""
    original_switch, original_stop = (
        ContinuousBatchingManager.switch_to_cb_friendly_attn,
        ContinuousBatchingManager.stop,
    )

    @wraps(original_switch)
    def switch(manager: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        name = _NAMES.get(model.config._attn_implementation, model.config._attn_implementation)
        if name in IMPLEMENTATIONS:
            if not model._supports_flash_attn:
                raise Refusal("continuous batching gives it no mask, and it does not work without one")
            _CALLERS[name] = contextvars.copy_context()
            model.config._attn_implementation = _twin_of(name)
        return original_switch(manager, model, *args, **kwargs)

    @wraps(original_stop)
    def stop(manager: Any, *args: Any, **kwargs: Any) -> None:
        original_stop(manager, *args, **kwargs)
        if not manager.is_running() and (name := _NAMES.get(manager.model.config._attn_implementation)):
            manager.model.config._attn_implementation = name

    ContinuousBatchingManager.switch_to_cb_friendly_attn, ContinuousBatchingManager.stop = switch, stop


def offer_continuous_batching(name: str) -> None:
    """Has `generate_batch` work for every model that is loaded with `attn_implementation=name`."""
    _NAMES[twin := _twin_of(name)] = name
    AttentionInterface.register(twin, partial(_forward_for_caller, name))
    if "|" not in twin:  # Under that prefix, Transformers 5.17 expects no mask maker, as the sign to make no mask.
        AttentionMaskInterface.register(twin, AttentionMaskInterface()[name])
    _answer_kernel_lookups()
    _rename_while_batching()
