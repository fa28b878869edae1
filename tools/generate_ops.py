"""Writes the Python op classes and the ops reference from the ops' Rust declarations.

Run it with `make generate`. With `--check` it only says whether they are stale.
"""

import argparse
import inspect
import json
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

from feedline import _native, recipes

ROOT = Path(__file__).resolve().parent.parent
SCALARS = {"integer": "int", "number": "float", "boolean": "bool", "string": "str", "null": "None"}

MODULE_HEAD = '''"""Native ops, for `Dataset.map`."""

# Generated from crates/ops by `make generate`. Do not edit.

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from os import PathLike
from typing import Literal

from feedline._op import Op
from feedline._statistics import Statistics
'''

REFERENCE_HEAD = """<!-- Generated from crates/ops by `make generate`. Do not edit. -->

# Ops and recipes

Ops are the native steps of `Dataset.map`, in `feedline.ops`. They check their parameters when they
are made, and their order when they are mapped.

The [image ops](vision.md) before `Normalize` in this list take pixels of
[any depth](images.md#depth-through-the-ops): height x width, height x width x channels, or a clip
of such frames. So the order is `DecodeImage`, then those, then `Normalize` or `Cast`. Boxes and
masks move with their image. Two random ops never share a draw; `field=[a, b]` gives several
fields one. A `dtype` may also be NumPy's or torch's own. [Text](text.md) and
[speech](speech.md) have pages of their own.

The ops from `ChannelsFirst` on are for [volumes](volumes.md). Those that move voxels change every
array of three or more axes alike, and take its last three axes as depth, height and width.

In Rust, `ops::RandomCrop::new(32).padding(4)` is Python's `ops.RandomCrop(32, padding=4)`.

| Recipe in `feedline.recipes` | Ops |
|---|---|
"""


class Parameter(NamedTuple):
    name: str
    annotation: str
    default: str | None
    doc: str


def annotation(schema: dict[str, Any]) -> str:
    if "const" in schema or "enum" in schema or "oneOf" in schema:
        values = schema.get("enum") or [option["const"] for option in schema["oneOf"]]
        return f"Literal[{', '.join(map(json.dumps, values))}]"
    if "anyOf" in schema:
        return " | ".join(map(annotation, schema["anyOf"]))
    if isinstance(schema["type"], list):
        return " | ".join(annotation(schema | {"type": kind}) for kind in schema["type"])
    if schema["type"] == "array" and "prefixItems" in schema:
        return f"tuple[{', '.join(map(annotation, schema['prefixItems']))}]"
    if schema["type"] == "array":
        return f"Sequence[{annotation(schema['items'])}]"
    if schema.get("format") == "path":
        return "str | PathLike[str]"
    return str(schema["title"] if schema["type"] == "object" else SCALARS[schema["type"]])


def literal(value: Any) -> str:
    if isinstance(value, str):
        return json.dumps(value)
    return repr(tuple(value) if isinstance(value, list) else value)


def paragraphs(text: str) -> list[str]:
    return [" ".join(paragraph.split()) for paragraph in text.split("\n\n")]


def parameters(op: dict[str, Any]) -> list[Parameter]:
    declared = [
        Parameter(
            name,
            annotation(schema),
            literal(op["defaults"][name]) if name in op["defaults"] else None,
            " ".join(paragraphs(schema["description"])),
        )
        for name, schema in op["schema"]["properties"].items()
    ]
    if not op["takes_statistics"]:
        return declared
    mean, std, *rest = declared
    doc = f"{mean.doc} Or what `Dataset.statistics` gave, with no `std`."
    mean = mean._replace(annotation=f"{mean.annotation} | Statistics", doc=doc)
    return [mean, std._replace(annotation=f"{std.annotation} | None", default="None"), *rest]


def python_class(op: dict[str, Any]) -> str:
    summary, *rest = paragraphs(op["schema"]["description"])
    doc = [textwrap.fill(summary, 93), *(textwrap.fill(paragraph, 96) for paragraph in rest)]
    args, fields = ["Args:"], []
    for parameter in parameters(op):
        entry = f"{parameter.name}: {parameter.doc}"
        args.append(textwrap.fill(entry, 96, initial_indent=" " * 4, subsequent_indent=" " * 8))
        if parameter.name == "field":
            fields.append("_: KW_ONLY")
        default = "" if parameter.default is None else f" = {parameter.default}"
        fields.append(f"{parameter.name}: {parameter.annotation}{default}")
    body = '"""' + "\n\n".join([*doc, "\n".join(args)]) + '\n"""\n\n' + "\n".join(fields)
    head = f"@dataclass(frozen=True, repr=False)\nclass {op['name']}(Op):\n"
    return head + textwrap.indent(body, " " * 4)


def python_module(ops: list[dict[str, Any]]) -> str:
    names = sorted(["Op", *(op["name"] for op in ops)])
    source = "\n".join([MODULE_HEAD, f"__all__ = {names}", *map(python_class, ops)])
    ruff = [sys.executable, "-m", "ruff", "format", "--stdin-filename", "ops.py"]
    return subprocess.check_output(ruff, input=source, encoding="utf-8", cwd=ROOT)


def reference_section(op: dict[str, Any]) -> str:
    text = paragraphs(op["schema"]["description"])
    if op["random"] and "random" not in f"{op['name']} {text[0]}".lower():
        text[0] += " It is random."
    rows = ["| Parameter | Type | Default | Meaning |", "|---|---|---|---|"]
    for name, kind, default, doc in parameters(op):
        cells = [f"`{name}`", f"`{kind}`", "required" if default is None else f"`{default}`", doc]
        rows.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    filled = (textwrap.fill(paragraph, 100) for paragraph in text)
    return "\n\n".join([f"## {op['name']}", *filled, "\n".join(rows)])


def call(op: str, params: dict[str, Any], defaults: dict[str, dict[str, Any]]) -> str:
    def spelled(value: Any) -> str:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return f"[{', '.join(call(**inner, defaults=defaults) for inner in value)}]"
        return literal(value)

    given = [
        f"{key}={spelled(value)}" if key in defaults[op] else spelled(value)
        for key, value in params.items()
        if key not in defaults[op] or value != defaults[op][key]
    ]
    return f"{op}({', '.join(given)})"


def recipe_row(name: str, ops: list[dict[str, Any]]) -> str:
    defaults = {op["name"]: op["defaults"] for op in ops}
    parameters = list(inspect.signature(getattr(recipes, name)).parameters.values())
    specs = _native.recipe(name, parameters[0].default, None)
    calls = ", ".join(f"`{call(op, json.loads(params), defaults)}`" for op, params in specs)
    arguments = ", ".join(f"{own.name}={own.default}" for own in parameters)
    return f"| `{name}({arguments})` | {calls} |\n"


def reference(ops: list[dict[str, Any]]) -> str:
    table = "".join(recipe_row(name, ops) for name in recipes.__all__)
    return REFERENCE_HEAD + table + "\n" + "\n\n".join(map(reference_section, ops)) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    ops = json.loads(_native.describe_ops())
    files = {"python/feedline/ops.py": python_module(ops), "docs/reference/ops.md": reference(ops)}
    for name, text in files.items():
        if not check:
            (ROOT / name).write_text(text, encoding="utf-8")
        elif (ROOT / name).read_text(encoding="utf-8") != text:
            sys.exit(f"{name} is stale; run `make generate`")


if __name__ == "__main__":
    main()
