"""Enters an attention function and its mask maker in Transformers' registries."""

import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any, NoReturn

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from fmhatune.deploy.table import Table
from fmhatune.runtime.hugging_face.forward import forward
from fmhatune.runtime.hugging_face.kernels import IMPLEMENTATIONS, Kernels
from fmhatune.runtime.hugging_face.masks import make_mask
from fmhatune.runtime.hugging_face.refusals import OwnAttention
from fmhatune.runtime.operator import Attention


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


def register(
    name: str, attention: Attention, mask_maker: Callable[..., Any] = make_mask, table: Table | None = None
) -> None:
    """Has every model that is loaded with `attn_implementation=name` call `attention`, whose `table` that is."""
    IMPLEMENTATIONS[name] = kernels = Kernels(attention, table)
    AttentionInterface.register(name, partial(forward, name))
    AttentionMaskInterface.register(name, partial(mask_maker, kernels=kernels))
    _refuse_own_attention_classes()
