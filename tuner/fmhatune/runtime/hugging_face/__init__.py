"""Makes `attn_implementation="fmhatune"` work in Transformers 5.

`masks` answers a model's request for a mask, `layout` turns that mask into a dense or a packed call, and `forward` is
the attention function that makes the call. `decoding` has the steps of `generate`, and `batching` and `paged` have
continuous batching.
"""

import os
from pathlib import Path

from fmhatune.deploy.table import read_table
from fmhatune.errors import require_extra
from fmhatune.runtime.operator import Attention, load


def register_transformers(table: str | os.PathLike[str] | None = None, name: str = "fmhatune") -> None:
    """After this, a model loaded with `attn_implementation=name` runs the table's kernels, or else the shipped ones."""
    require_extra("transformers", "transformers")
    from fmhatune.runtime.hugging_face.batching import offer_continuous_batching
    from fmhatune.runtime.hugging_face.registry import register

    if table is None:
        register(name, Attention(""))
    else:
        register(name, load(table), table=read_table(Path(table)))
    offer_continuous_batching(name)
