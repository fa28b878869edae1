"""Generates the Python op classes and the ops reference from the ops' Rust declarations.

Run it with `make generate`. With `--check` it only reports whether they are stale. Either way it
runs every op's example.
"""

import argparse
import contextlib
import inspect
import itertools
import json
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from feedline import _native, recipes

ROOT = Path(__file__).resolve().parent.parent
SCALARS = {"integer": "int", "number": "float", "boolean": "bool", "string": "str", "null": "None"}

MODULE_HEAD = '''"""Native ops, for `Dataset.map`."""

# Generated from the Rust declarations by `make generate`. Do not edit.

from collections.abc import Sequence
from dataclasses import KW_ONLY
from os import PathLike
from typing import Literal

from feedline._op import Op
from feedline._statistics import Statistics
'''

REFERENCE_HEAD = """<!-- Generated from the Rust declarations by `make generate`. Do not edit. -->

# Ops and recipes

Ops are the native transforms for `Dataset.map`, in `feedline.ops`. They check their parameters when
they are created, and their order when they are mapped. Each random op has its own RNG. A `dtype`
may also be a NumPy or torch dtype.

In Rust, `ops::RandomCrop::new(32).padding(4)` is Python's `ops.RandomCrop(32, padding=4)`.

| Recipe in `feedline.recipes` | Ops |
|---|---|
"""

GROUP_INTROS = {
    "Images": """The [image ops](vision.md) before `Normalize` in this list accept
[any bit depth](images.md#depth-through-the-ops), as height x width, height x width x channels, or a
clip of such frames. So the order is `DecodeImage`, then those, then `Normalize` or `Cast`. Boxes
and masks are transformed with their image.""",
    "Audio": "See also [speech](speech.md).",
    "Text": "See also [text](text.md).",
    "Volumes": """These are for [volumes](volumes.md). The geometric ones transform every array
of three or more axes alike, and treat its last three axes as depth, height and width.""",
    "Any data": "These read files, convert numbers and combine other ops.",
}
# A `field` row that at least this many ops of a group share is stated once, under the group.
MIN_SHARED_FIELDS = 4
EXAMPLE_PREFIX = "In Python: "
EXAMPLE_TOKENIZER = {"model": {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}}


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


def description(op: dict[str, Any]) -> tuple[list[str], str]:
    """The paragraphs of an op's doc comment, and the example in its last one."""
    *text, last = paragraphs(op["schema"]["description"])
    if not last.startswith(f"{EXAMPLE_PREFIX}`ops.{op['name']}("):
        sys.exit(
            f"end the doc comment of {op['name']} with {EXAMPLE_PREFIX}`ops.{op['name']}(...)`"
        )
    return text, last.removeprefix(EXAMPLE_PREFIX).strip("`")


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
    doc = f"{mean.doc} Or the result of `Dataset.statistics`, without `std`."
    mean = mean._replace(annotation=f"{mean.annotation} | Statistics", doc=doc)
    return [mean, std._replace(annotation=f"{std.annotation} | None", default="None"), *rest]


def python_class(op: dict[str, Any]) -> str:
    (summary, *rest), example = description(op)
    doc = [textwrap.fill(summary, 93), *(textwrap.fill(paragraph, 96) for paragraph in rest)]
    args = ["Args:"]
    fields = []
    for parameter in parameters(op):
        entry = f"{parameter.name}: {parameter.doc}"
        args.append(textwrap.fill(entry, 96, initial_indent=" " * 4, subsequent_indent=" " * 8))
        if parameter.name == "field":
            fields.append("_: KW_ONLY")
        default = "" if parameter.default is None else f" = {parameter.default}"
        fields.append(f"{parameter.name}: {parameter.annotation}{default}")
    doc += ["\n".join(args), f"Example:\n    ds.map({example})"]
    body = '"""' + "\n\n".join(doc) + '\n"""\n\n' + "\n".join(fields)
    head = f"class {op['name']}(Op):\n"
    return head + textwrap.indent(body, " " * 4)


def python_module(ops: list[dict[str, Any]]) -> str:
    names = sorted(["Op", *(op["name"] for op in ops)])
    source = "\n".join([MODULE_HEAD, f"__all__ = {names}", *map(python_class, ops)])
    ruff = [sys.executable, "-m", "ruff", "format", "--stdin-filename", "ops.py"]
    return subprocess.check_output(ruff, input=source, encoding="utf-8", cwd=ROOT)


def run_examples(module: str, ops: list[dict[str, Any]]) -> None:
    """Creates each example's op from the generated `module`, which checks its parameters."""
    classes: dict[str, Any] = {"__name__": "feedline.ops"}
    exec(module, classes)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("tokenizer.json").write_text(json.dumps(EXAMPLE_TOKENIZER), encoding="utf-8")
        for op in ops:
            eval(description(op)[1], {"ops": SimpleNamespace(**classes)})


def table(rows: list[Parameter]) -> str:
    lines = ["| Parameter | Type | Default | Meaning |", "|---|---|---|---|"]
    for name, kind, default, doc in rows:
        cells = [f"`{name}`", f"`{kind}`", "required" if default is None else f"`{default}`", doc]
        lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(lines)


def op_section(op: dict[str, Any], shared: Parameter | None) -> str:
    text, example = description(op)
    if op["random"] and "random" not in f"{op['name']} {text[0]}".lower():
        text[0] += " It is random."
    blocks = [f"### {op['name']}", f"`{example}`", *(textwrap.fill(part, 100) for part in text)]
    if rows := [row for row in parameters(op) if row != shared]:
        blocks.append(table(rows))
    return "\n\n".join(blocks)


def group_section(group: str, ops: list[dict[str, Any]]) -> str:
    blocks = [f"## {group}", GROUP_INTROS[group]]
    fields = [row for op in ops for row in parameters(op) if row.name == "field"]
    shared: Parameter | None = max(fields, key=fields.count)
    if shared and fields.count(shared) >= MIN_SHARED_FIELDS:
        blocks += ["Each also has this parameter, unless it lists its own:", table([shared])]
    else:
        shared = None
    return "\n\n".join([*blocks, *(op_section(op, shared) for op in ops)])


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
    rows = "".join(recipe_row(name, ops) for name in recipes.__all__)
    groups = itertools.groupby(ops, key=lambda op: op["group"])
    sections = (group_section(group, list(members)) for group, members in groups)
    return REFERENCE_HEAD + rows + "\n" + "\n\n".join(sections) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    ops = json.loads(_native.describe_ops())
    module = python_module(ops)
    run_examples(module, ops)
    files = {"python/feedline/ops.py": module, "docs/reference/ops.md": reference(ops)}
    for name, text in files.items():
        if not check:
            (ROOT / name).write_text(text, encoding="utf-8")
        elif (ROOT / name).read_text(encoding="utf-8") != text:
            sys.exit(f"{name} is stale; run `make generate`")


if __name__ == "__main__":
    main()
