"""Checks the Rust workspace's layering: no dependency cycle, and no crate over the size limit.

Crates may not form a cycle, and neither may sibling modules at any depth. A module and its own
submodules may use each other, as Rust intends. Tests are left out of the graph.
"""

import graphlib
import re
import sys
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

MAX_CRATE_LINES = 12_000

Module = tuple[str, ...]
Graph = dict[str, set[str]]

TEXT = re.compile(r"""//[^\n]*|\br(#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'""", re.DOTALL)
TESTS = re.compile(r"^#\[cfg\(test\)\]\nmod \w+ \{\n.*?^\}", re.DOTALL | re.MULTILINE)
INLINE_MODULE = re.compile(r"^(?:pub )?mod \w+ \{\n.*?^\}", re.DOTALL | re.MULTILINE)
USE = re.compile(r"\buse ([^;]+);")
PATH = re.compile(r"(?<![\w$:])(?:crate|super|self)(?:::\w+)+")


def flatten(tree: str) -> Iterator[str]:
    """The paths in a `use` tree: `a::{b, c as d}` has `a::b` and `a::c as d`."""
    prefix, brace, rest = tree.strip().partition("{")
    if not brace:
        yield from [prefix] if prefix else []
        return
    depth = 0
    start = 0
    for at, letter in enumerate(rest):
        depth += (letter == "{") - (letter == "}")
        if depth < 0 or (letter == "," and depth == 0):
            yield from ((prefix + path).removesuffix("::self") for path in flatten(rest[start:at]))
            start = at + 1


class Crate:
    """The modules under a `src` folder, and the paths that each of them names."""

    def __init__(self, source: Path) -> None:
        self.paths: dict[Module, list[str]] = {}
        self.imports: dict[Module, dict[str, str]] = {}
        for file in sorted(source.rglob("*.rs")):
            module = file.relative_to(source).with_suffix("").parts
            if "tests" in module or module == ("main",):
                continue
            module = module[:-1] if module[-1] in ("lib", "mod") else module
            code = TESTS.sub("", TEXT.sub("", file.read_text("utf-8")))
            code = INLINE_MODULE.sub(lambda found: found[0].replace("super::", "self::"), code)
            used = [path for tree in USE.findall(code) for path in flatten(tree)]
            self.imports[module] = {re.split("::| as ", p)[-1]: p.split(" as ")[0] for p in used}
            self.paths[module] = [*self.imports[module].values(), *PATH.findall(USE.sub("", code))]

    def resolve(self, module: Module, path: str) -> Module | None:
        """The module that defines `path` as seen from `module`, unless that is in another crate."""
        for position, name in enumerate(path.split("::")):
            if name == "crate":
                module = ()
            elif name == "super":
                module = module[:-1]
            elif (*module, name) in self.paths:
                module = (*module, name)
            elif name != "self":
                if position == 0:
                    return None
                origin = self.imports.get(module, {}).get(name)
                # An exported macro is imported from the root, where it appears to import itself.
                return self.resolve(module, origin) if origin and origin != path else module
        return module

    def sibling_graphs(self) -> Iterator[Graph]:
        """For each module, which of its submodules use which."""
        graphs: dict[Module, Graph] = defaultdict(lambda: defaultdict(set))
        for module, paths in self.paths.items():
            for target in filter(None, (self.resolve(module, path) for path in paths)):
                for depth, (own, other) in enumerate(zip(module, target, strict=False)):
                    if own != other:
                        user, used = ("::".join(m[: depth + 1]) for m in (module, target))
                        graphs[module[:depth]][user].add(used)
                        break
        yield from graphs.values()


def cycle_in(graph: Graph) -> Iterator[str]:
    try:
        graphlib.TopologicalSorter({key: sorted(graph[key]) for key in sorted(graph)}).prepare()
    except graphlib.CycleError as error:
        yield " -> ".join(reversed(error.args[1]))


def problems(root: Path) -> Iterator[str]:
    crates: Graph = {}
    for manifest in sorted(root.glob("crates/*/Cargo.toml")):
        package = tomllib.loads(manifest.read_text("utf-8"))
        name = package["package"]["name"]
        crates[name] = set(package.get("dependencies", ()))
        for graph in Crate(manifest.parent / "src").sibling_graphs():
            yield from (f"{name} has a cycle of modules: {cycle}" for cycle in cycle_in(graph))
        lines = sum(file.read_bytes().count(b"\n") for file in manifest.parent.rglob("*.rs"))
        if lines > MAX_CRATE_LINES:
            yield f"{name} has {lines:,} lines; split it to at most {MAX_CRATE_LINES:,}"
    yield from (f"the crates have a cycle: {cycle}" for cycle in cycle_in(crates))


if __name__ == "__main__":
    root = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1]
    sys.exit("\n".join(problems(root)) or None)
