"""Lists the public surface: Python, Rust, the command line and the environment.

`make generate` writes it to tests/golden/surface.txt, and a test compares the two.
"""

import dataclasses
import dis
import functools
import importlib
import inspect
import os
import re
import subprocess
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
SNAPSHOT = ROOT / "tests/golden/surface.txt"
EXPORT = r"^ *pub use ([\w:]+)::\{?([^;}]+)"
ENUM_MACRO = r"^macro_rules! (dtypes|formats) .*?=> \{\n(.*?)^    \};.*?^\1! ?[({](.*?)^[)}]"
SPECIAL_METHODS = ("__len__", "__iter__", "__getitem__", "__call__", "__enter__")


def parameters(function: Any) -> str:
    own = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in own if each.name != "self"]
    return re.sub(r"<object object at \w+>", "...", str(inspect.Signature(bare)))


def python_class(name: str, cls: type) -> Iterator[str]:
    ours = [base for base in cls.__mro__ if base.__module__.startswith("feedline")]
    bases = [base.__name__ for base in cls.__mro__[1:] if base.__name__[0] != "_"]
    # Datasets come from functions, such as `open`.
    has_arguments = name != "feedline.Dataset" and any("__init__" in vars(base) for base in ours)
    yield f"{name}{parameters(cls.__init__) if has_arguments else ''}: {', '.join(bases[:2])}"  # type: ignore[misc]
    members = {key: value for base in reversed(ours) for key, value in vars(base).items()}
    fields = {own.name for own in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else ()
    if inspect.isfunction(start := vars(cls).get("__init__")) and not fields:
        steps = dis.get_instructions(start)
        members = {own.argval: None for own in steps if own.opname == "STORE_ATTR"} | members
    for key, value in sorted(members.items()):
        if (key[0] != "_" or key in SPECIAL_METHODS) and key not in fields:
            yield f"{name}.{key}{parameters(value) if inspect.isfunction(value) else ''}"


def python() -> Iterator[str]:
    package = ROOT / "python/feedline"
    paths = [path for path in sorted(package.iterdir()) if path.name[0] not in "_."]
    names = [f"feedline.{path.stem}" for path in paths if path.suffix in ("", ".py")]
    for module in map(importlib.import_module, ["feedline", *names]):
        for key in sorted(module.__all__):
            name = f"{module.__name__}.{key}"
            value = getattr(module, key)
            if inspect.isclass(value):
                yield from python_class(name, value)
            else:
                yield name + (parameters(value) if callable(value) else "")


def flags(*command: str) -> Iterator[str]:
    words = [sys.executable, "-m", "feedline", *command, "--help"]
    text = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    name = " ".join(["feedline", *command])
    yield name + "".join(re.findall(r"^Usage:.*?((?: [<\[](?!OPTIONS|COMMAND)\S+)*)$", text, re.M))
    for flag in re.findall(r"^ +((?:-\w, )?--[\w-]+(?: <\S+>)?)", text, re.M):
        if flag not in ("-h, --help", "--json") or not command:
            yield f"{name} {flag}"
    listed = text.partition("Commands:\n")[2].partition("\n\n")[0]
    for own in re.findall(r"^  (\w+)", listed, re.M):
        if own != "help":
            yield from flags(*command, own)


def sources(pattern: str) -> list[Path]:
    return [path for path in sorted(ROOT.glob(pattern)) if "tests" not in path.parts[-2:]]


def environment() -> list[str]:
    paths = sources("crates/*/src/**/*.rs") + sources("python/**/*.py")
    found = (re.findall(r'"(FEEDLINE_[A-Z_]+)"', path.read_text("utf-8")) for path in paths)
    return sorted({name for names in found for name in names})


def expanded(macro: re.Match[str]) -> str:
    """The enum that a macro declares from a list of variants."""
    variants = "".join(f"    {name},\n" for name in re.findall(r'(\w+) (?:"|=>)', macro[3]))
    return re.sub(r"^ *\$\(.*\$variant,\)\*\n", variants, textwrap.dedent(macro[2]), flags=re.M)


@functools.cache
def visible(path: Path) -> str:
    """A Rust file without comments and hidden items. It relies on rustfmt's indentation."""
    source = re.sub(r"^ *//.*\n", "", path.read_text("utf-8"), flags=re.M)
    source = re.sub(ENUM_MACRO, expanded, source, flags=re.M | re.S)
    item = r"(?:\1#.*\n)*\1\S.*\n(?:\1 .*\n|\n(?=\1 )|\1[)}\]{].*\n|\1where\n)*"
    return re.sub(rf"^( *)#\[doc\(hidden\)\]\n{item}", "", source, flags=re.M)


def one_line(text: str) -> str:
    return re.sub(r"(?<=\() |,? (?=\))|,$", "", " ".join(text.split()))


def signatures(source: str, indent: str) -> Iterator[tuple[str, str]]:
    found = rf"^{indent}pub (?:const )?(?:fn|type|const) (\w+)(.*?)(?:\s*\{{$|;$)"
    for name, rest in re.findall(found, source, re.M | re.S):
        yield name, one_line(rest)


def rust_item(name: str, source: str) -> Iterator[str]:
    shape = rf"^((?:#\[.*\n)*)pub (struct|enum|trait) {name}\b(.*)\n((?:(?: .*)?\n)*?(?=\}}))?"
    for attributes, kind, head, body in re.findall(shape, source, re.M):
        is_open = "non_exhaustive" in attributes
        yield f"{name}: {kind}{', non-exhaustive' * is_open}"
        body = re.sub(r"^ *#\[.*\n", "", body if head.endswith("{") else "", flags=re.M)
        start = {"struct": "pub ", "enum": "", "trait": "(?:fn|const) "}[kind]
        for member in re.findall(rf"^    {start}(\w.*\n(?:     .*\n|    [)}}].*\n)*)", body, re.M):
            yield f"{name}::{one_line(member.partition(' {')[0] if kind == 'trait' else member)}"
    generic = r"(?:<[^\n]*>)?"
    for own in re.findall(rf"^impl{generic} (\S+) for {name}{generic} \{{", source, re.M):
        yield f"{name}: impl {own}"
    for body in re.findall(rf"^impl{generic} {name}{generic} \{{\n(.*?)^\}}", source, re.M | re.S):
        yield from (f"{name}::{own}{rest}" for own, rest in signatures(body, "    "))
    yield from (own + rest for own, rest in signatures(source, "") if own == name)


def home_of(name: str, module: Path) -> Path:
    """The file that defines `name`, by following the exports of `module`."""
    folder = module.parent if module.stem in ("lib", "mod") else module.with_suffix("")
    for path, names in re.findall(EXPORT, module.read_text("utf-8"), re.M):
        if name in re.findall(r"\w+", names):
            first, *rest = path.removeprefix("self::").split("::")
            start = folder / first
            if first == "crate":
                start = next(own for own in module.parents if own.name == "src")
            elif first.startswith("feedline_"):
                start = ROOT / "crates" / first.removeprefix("feedline_").replace("_", "-") / "src"
            if rest[:1] == ["packed"]:
                start = ROOT / "crates" / rest.pop(0) / "src"
            inner = start.joinpath(*rest)
            files = (inner.with_suffix(".rs"), inner / "mod.rs", inner / "lib.rs")
            return home_of(name, next(own for own in files if own.exists()))
    return module


def exports(module: Path, source: str) -> Iterator[str]:
    """The items that `source`, a part of `module`, exports by name."""
    for _, names in re.findall(EXPORT, source, re.M):
        for name in re.findall(r"\w+", names):
            home = home_of(name, module)
            if (inner := home.with_name(f"{name}.rs")).exists() and home.stem == "lib":
                yield from (f"{name}::{a}{b}" for a, b in signatures(visible(inner), ""))
                continue
            # Its methods may lie anywhere in its crate, unless another type has its name.
            crate = sources(f"crates/{home.relative_to(ROOT).parts[1]}/src/**/*.rs")
            twins = [own for own in crate if re.search(rf"(struct|enum) {name}\b", visible(own))]
            files = [home] + [own for own in crate if own != home and twins == [home]]
            yield from [line for own in files for line in rust_item(name, visible(own))] or [name]


def rust() -> Iterator[str]:
    """Ops are listed by name, since their fields are those of the generated Python classes."""
    front = ROOT / "crates/feedline/src/lib.rs"
    yield from (name + rest for name, rest in signatures(visible(front), ""))
    yield from exports(front, visible(front))
    for module in sources("crates/ops*/src/lib.rs"):
        listed = visible(module).partition("builtin_ops! {")[2]
        yield from (f"ops::{name}" for name in re.findall(r"^ {8}[\w:]+::(\w+)", listed, re.M))
        yield from exports(module, listed)


def surface() -> str:
    parts = {
        "Python": python(),
        "Rust": rust(),
        "The command line": flags(),
        "The environment": environment(),
    }
    return "\n".join(f"# {title}\n" + "\n".join(lines) + "\n" for title, lines in parts.items())


if __name__ == "__main__":
    # TensorFlow would otherwise ask a cloud's metadata service where it runs.
    os.environ["NO_GCE_CHECK"] = "true"
    Path(sys.argv[1] if sys.argv[1:] else SNAPSHOT).write_text(surface(), "utf-8")
