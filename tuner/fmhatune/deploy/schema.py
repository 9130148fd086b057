"""Writes the parts of export.schema.json that follow from the problem's declaration.

Run `python -m fmhatune.deploy.schema` after declaring a field. A test fails until then.
"""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

from fmhatune_kernels.declaration import HEAD_SIZE_STEP, MAX_HEAD_SIZE, Declaration
from fmhatune_kernels.problem import FIELDS, Spec

FILE = Path(__file__).parents[1] / "export.schema.json"

_BY_KIND: dict[str, dict[str, Any]] = {
    "size": {"type": "integer", "minimum": 1},
    "head_size": {"type": "integer", "minimum": HEAD_SIZE_STEP, "maximum": MAX_HEAD_SIZE, "multipleOf": HEAD_SIZE_STEP},
    "flag": {"type": "boolean"},
    "window": {"type": ["array", "null"], "minItems": 2, "maxItems": 2, "items": {"type": "integer", "minimum": -1}},
    "cap": {"type": ["number", "null"]},
}


def _of_field(declared: Declaration) -> dict[str, Any]:
    return {"enum": list(declared.choices)} if declared.kind == "choice" else _BY_KIND[declared.kind]


def _of_object(properties: dict[str, Any]) -> dict[str, Any]:
    required = [name for name in properties if name in FIELDS and not FIELDS[name].later]
    return {"type": "object", "required": required, "properties": properties}


def as_declared() -> dict[str, Any]:
    """The schema in the file, with the definitions of a problem and a spec that the declaration gives."""
    schema: dict[str, Any] = json.loads(FILE.read_bytes())
    schema["$defs"]["problem"] = _of_object({name: _of_field(declared) for name, declared in FIELDS.items()})
    schema["$defs"]["spec"] = _of_object(
        {each.name: _BY_KIND["flag"] if each.type is bool else _of_field(FIELDS[each.name]) for each in fields(Spec)}
    )
    return schema


if __name__ == "__main__":
    FILE.write_text(json.dumps(as_declared(), indent=2) + "\n")
