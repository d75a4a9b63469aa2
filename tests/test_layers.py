"""Imports point down the table of docs/architecture.md."""

import ast
import graphlib
import pathlib

import optaxclip as oc

PACKAGE = pathlib.Path(oc.__file__).parent
LAYERS = ["_compat", "_tree", "_norms", "_clip", "_methods", "_settings", "_step"]
LAYERS += ["_stored", "_report", "_adopt", "plot", "flax", "keras"]
LAYERS += ["__init__", "__main__", "_selfcheck", "selfcheck"]
SOURCES = {
    path.relative_to(PACKAGE).with_suffix("").parts: ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
}


def imports(source):
    """The files of the package that a file imports, anywhere in it."""
    for node in ast.walk(source):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "Spell imports in full."
            for alias in node.names:
                top, *rest = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if top == "optaxclip":
                    files = [tuple(rest), tuple(rest[:-1]), (*rest[:-1], "__init__")]
                    yield next(file for file in files if file in SOURCES)


def test_every_file_is_in_a_layer():
    assert {file[0] for file in SOURCES} == set(LAYERS)


def test_imports_point_down():
    edges = [(file, other) for file, source in SOURCES.items() for other in imports(source)]
    assert (("_norms", "rescale"), ("_norms", "sums")) in edges
    assert [edge for edge in edges if LAYERS.index(edge[0][0]) < LAYERS.index(edge[1][0])] == []


def test_imports_form_no_cycle():
    graph = {file: set(imports(source)) for file, source in SOURCES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


def test_the_references_import_nothing_that_they_judge():
    own = {file for file in SOURCES if file[:2] == ("_selfcheck", "reference")}
    imported = {other for file in own for other in imports(SOURCES[file])}
    assert imported and imported <= own
