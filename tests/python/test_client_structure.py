"""How the Python package's files may depend on each other."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import lossd

pytestmark = pytest.mark.once

PACKAGE = Path(lossd.__file__).parent
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path.read_text()
    for path in PACKAGE.rglob("*.py")
    if path.name != "__init__.py" and path.parent.name != "v1"
}


def test_no_imports_form_a_cycle_not_even_for_types():
    def imported(source):
        froms = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom)]
        names = {n for f in froms for a in f.names for n in (f.module, f"{f.module}.{a.name}")}
        return names & SOURCES.keys()

    graph = {name: imported(source) for name, source in SOURCES.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("lossd._resident") < order.index("lossd.torch.optim")


def test_one_file_has_every_private_name_of_pytorchs():
    private = re.compile(
        r"\b(torch|dist)(\.\w+)*\._[A-Za-z]|^from torch\S* import _"
        r"|\._(parameters|modules|version|apply|make_subclass|load_from_state_dict)\b",
        re.MULTILINE,
    )
    users = [
        n for n, source in SOURCES.items() if private.search(source.replace("lossd.torch", ""))
    ]
    assert users == ["lossd.torch._private"]
