"""The examples in the public API's docstrings run, and every public item has a docstring."""

import doctest
import inspect
from pathlib import Path

import numpy as np
import pytest

import feedline as fl
import feedline.torch


def public_items():
    for module in (fl, fl.ray, fl.recipes, fl.video, feedline.torch):
        for name in module.__all__:
            item = getattr(module, name)
            yield name, item
            members = vars(item) if inspect.isclass(item) else {}
            for key, member in members.items():
                if key[0] != "_" and (inspect.isfunction(member) or isinstance(member, property)):
                    yield f"{name}.{key}", member


DOCSTRINGS = {"feedline": fl.__doc__} | {name: item.__doc__ for name, item in public_items()}


def test_every_public_item_has_a_docstring():
    assert [name for name, text in DOCSTRINGS.items() if not text] == []


@pytest.mark.parametrize("name", [name for name, text in DOCSTRINGS.items() if ">>>" in str(text)])
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"fl": fl, "np": np, "Path": Path}
    example = doctest.DocTestParser().get_doctest(DOCSTRINGS[name], names, name, None, None)
    assert doctest.DocTestRunner().run(example).failed == 0
