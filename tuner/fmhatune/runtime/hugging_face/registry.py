"""Enters an attention function and its mask maker in Transformers' registries."""

import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any, NoReturn

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from fmhatune.runtime.hugging_face.forward import forward
from fmhatune.runtime.hugging_face.kernels import IMPLEMENTATIONS, Kernels
from fmhatune.runtime.hugging_face.refusals import OwnAttention


def _no_attention_class(*_: Any, **__: Any) -> NoReturn:
    raise OwnAttention("it chooses among attention classes of its own")


@cache
def _refuse_own_attention_classes() -> None:
    """A few models look the implementation's name up in a dict of their own, where ours would raise KeyError.

    Transformers has no hook for that, but asks every model for `get_correct_attn_implementation` before its layers
    are built. So our name is added to the dicts of that model's module then, with a refusal in place of a class.
    """
    original = PreTrainedModel.get_correct_attn_implementation

    @wraps(original)
    def checked(model: Any, *args: Any, **kwargs: Any) -> Any:
        name = original(model, *args, **kwargs)
        if name in IMPLEMENTATIONS and (module := sys.modules.get(type(model).__module__)):
            for variable, classes in vars(module).items():
                if variable.endswith("ATTENTION_CLASSES"):
                    classes.setdefault(name, _no_attention_class)
        return name

    PreTrainedModel.get_correct_attn_implementation = checked


def register(name: str, kernels: Kernels, mask_maker: Callable[..., Any]) -> None:
    """Has every model that is loaded with `attn_implementation=name` call the kernels."""
    IMPLEMENTATIONS[name] = kernels
    AttentionInterface.register(name, partial(forward, name))
    AttentionMaskInterface.register(name, mask_maker)
    _refuse_own_attention_classes()
