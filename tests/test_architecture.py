"""Imports run one way, families stay in their files, and private names stay in their modules."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import numpyro_nac as nac
from numpyro_nac.generators import families

PACKAGE = Path(nac.__file__).parent
MODULES = {
    path.relative_to(PACKAGE).with_suffix("").parts: ast.parse(path.read_text(encoding="utf-8"))
    for path in PACKAGE.rglob("*.py")
}
# Each part may import only those before it. CONTRIBUTING.md has the same order.
LAYERS = """numerics arrays jax_utils tree kernel generators margins censoring likelihood
    sampling distributions datasets data inference prediction regression checks arviz_data plots
    pickling migration __init__ __main__""".split()  # noqa: SIM905
# Other libraries' names, which are meant to be used in spite of their underscores.
NAMED_TUPLE_METHODS = {"_asdict", "_fields", "_make", "_replace"}
NUMPYRO_HOOKS = {"_batch_shape", "_event_shape", "_inverse", "_validate_args"}


def imports(module):
    """Each imported name, as a path from the package's top."""
    for node in ast.walk(module):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "numpyro_nac":
            yield from ((*node.module.split(".")[1:], name.name) for name in node.names)


def test_imports_run_one_way():
    upward = [
        (path, target)
        for path, module in MODULES.items()
        for target in imports(module)
        if LAYERS.index(target[0]) > LAYERS.index(path[0])
    ]
    assert not upward


def imported_module(target):
    """The file that an imported name is, or else the file that defines it."""
    candidates = (target, (*target, "__init__"), target[:-1], (*target[:-1], "__init__"))
    return next(path for path in candidates if path in MODULES)


def test_no_modules_import_each_other_even_for_types_or_inside_functions():
    graph = {path: set(map(imported_module, imports(module))) for path, module in MODULES.items()}
    order = list(TopologicalSorter(graph).static_order())  # a CycleError lists the modules
    assert set(order) == set(MODULES)


def test_no_two_files_have_the_same_name():
    counts = Counter(path[-1] for path in MODULES if path[-1] != "__init__")
    assert not [name for name, count in counts.items() if count > 1]


def test_no_file_or_folder_starts_with_an_underscore():
    names = {name for path in MODULES for name in path if name.startswith("_")}
    assert names == {"__init__", "__main__"}


def test_only_the_export_list_imports_a_family():
    users = {
        path
        for path, module in MODULES.items()
        for target in imports(module)
        if target[-1] in families.__all__ and path[:2] != ("generators", "families")
    }
    # A regression has a default family, and treats independence and the networks apart.
    assert {path[0] for path in users} == {"__init__", "regression"}


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def test_no_module_reads_a_private_member_that_another_defines():
    def defined(module):
        nodes = list(ast.walk(module))
        stored = [n for n in nodes if isinstance(getattr(n, "ctx", None), ast.Store)]
        names = {getattr(n, "id", None) or getattr(n, "attr", "") for n in stored}
        names |= {n.name for n in nodes if isinstance(n, ast.FunctionDef | ast.ClassDef)}
        return set(filter(is_private, names))

    private = {path: defined(module) for path, module in MODULES.items()}
    everyone = set().union(*private.values()) - NAMED_TUPLE_METHODS - NUMPYRO_HOOKS
    reached = [
        (path, node.attr)
        for path, module in MODULES.items()
        for node in ast.walk(module)
        if isinstance(node, ast.Attribute) and node.attr in everyone - private[path]
    ]
    assert not reached


def test_no_module_imports_a_private_name():
    imported = [
        (path, target)
        for path, module in MODULES.items()
        for target in imports(module)
        if is_private(target[-1]) and target not in MODULES and path != ("pickling",)
    ]
    assert not imported
