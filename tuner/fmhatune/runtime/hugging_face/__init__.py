"""Makes `attn_implementation="fmhatune"` work in Transformers 5.

`masks` answers a model's request for a mask, `layout` turns that mask into a dense or a packed call, and `forward` is
the attention function that makes the call.
"""

import os
import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any, NoReturn

from fmhatune.errors import require_extra
from fmhatune.runtime.hugging_face.forward import IMPLEMENTATIONS, forward
from fmhatune.runtime.hugging_face.masks import OwnAttention, make_mask
from fmhatune.runtime.operator import Attention, load


def _no_attention_class(*_: Any, **__: Any) -> NoReturn:
    raise OwnAttention("it chooses among attention classes of its own")


@cache
def _refuse_own_attention_classes() -> None:
    """A few models look the implementation's name up in a dict of their own, where ours would raise KeyError.

    Transformers has no hook for that, but asks every model for `get_correct_attn_implementation` before its layers
    are built. So our name is added to the dicts of that model's module then, with a refusal in place of a class.
    """
    from transformers import PreTrainedModel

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


def register(name: str, attention: Attention, mask_maker: Callable[..., Any] = make_mask) -> None:
    """Has every model that is loaded with `attn_implementation=name` call `attention`."""
    require_extra("transformers", "transformers")
    from transformers import AttentionInterface, AttentionMaskInterface

    IMPLEMENTATIONS[name] = attention
    AttentionInterface.register(name, partial(forward, name))
    AttentionMaskInterface.register(name, mask_maker)
    _refuse_own_attention_classes()


def register_transformers(table: str | os.PathLike[str] | None = None, name: str = "fmhatune") -> None:
    """After this, a model loaded with `attn_implementation=name` runs the table's kernels, or else the shipped ones."""
    register(name, Attention("") if table is None else load(table))
