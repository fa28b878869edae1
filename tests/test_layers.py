"""The workspace has no dependency cycle, and the check would find one."""

import subprocess
import sys

import pytest

from support import ROOT, write_files


def check(root):
    done = subprocess.run([sys.executable, ROOT / "tools/layers.py", root], capture_output=True)
    assert bool(done.returncode) == bool(done.stderr)
    return done.stderr.decode().strip()


def crate(name, files, needs=()):
    manifest = f'[package]\nname = "{name}"\n[dependencies]\n'
    manifest += "".join(f"{other}.workspace = true\n" for other in needs)
    own = {f"crates/{name}/src/{path}": text.encode() for path, text in files.items()}
    return own | {f"crates/{name}/Cargo.toml": manifest.encode()}


def test_the_workspace_is_layered():
    assert check(ROOT) == ""


@pytest.mark.parametrize(
    "back",
    [
        "use crate::a::A;",
        "use super::{c::C, a::{self, inner::Other}};",
        "use crate::{Alias, c};",
        "fn f() -> crate::a::A {}",
    ],
)
def test_a_cycle_of_modules_is_found_however_it_is_spelled(tmp_path, back):
    files = {"lib.rs": "pub use a::A as Alias;", "a.rs": "use crate::b::B;", "c.rs": ""}
    write_files(tmp_path, crate("x", files | {"b.rs": back}))
    assert check(tmp_path) == "x has a cycle of modules: a -> b -> a"


def test_nesting_hides_no_cycle(tmp_path):
    files = {"m/mod.rs": "use self::a::A;", "m/a.rs": "use super::b::B;", "m/b.rs": "use super::A;"}
    write_files(tmp_path, crate("x", files | {"lib.rs": ""}))
    assert check(tmp_path) == "x has a cycle of modules: m::a -> m::b -> m::a"


def test_comments_strings_and_tests_are_no_dependencies(tmp_path):
    back = '// crate::a::A\nconst S: &str = "crate::a";\n#[cfg(test)]\nmod t {\n use crate::a;\n}\n'
    write_files(tmp_path, crate("x", {"lib.rs": "", "a.rs": "use crate::b::B;", "b.rs": back}))
    assert check(tmp_path) == ""


def test_a_cycle_of_crates_and_an_oversized_crate_are_found(tmp_path):
    large = crate("y", {"lib.rs": "\n" * 12_001}, needs=["x"])
    write_files(tmp_path, crate("x", {"lib.rs": ""}, needs=["y"]) | large)
    assert check(tmp_path).splitlines() == [
        "y has 12,001 lines; split it to at most 12,000",
        "the crates have a cycle: x -> y -> x",
    ]
