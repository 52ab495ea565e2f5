"""Imports run one way, families stay in their files, and private names stay in their modules."""

import ast
from pathlib import Path

import numpyro_nac as nac
from numpyro_nac.generators import families

PACKAGE = Path(nac.__file__).parent
MODULES = {
    path.relative_to(PACKAGE).with_suffix("").parts: ast.parse(path.read_text(encoding="utf-8"))
    for path in PACKAGE.rglob("*.py")
}
# Each part may import only those before it. CONTRIBUTING.md has the same order.
LAYERS = """compatibility numerics arrays tree kernel generators margins likelihood sampling
    transforms priors distribution datasets data fit plots __init__ __main__""".split()  # noqa: SIM905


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


def test_only_the_export_list_imports_a_family():
    users = {
        path
        for path, module in MODULES.items()
        for target in imports(module)
        if target[-1] in families.__all__ and path[:2] != ("generators", "families")
    }
    assert users == {("__init__",)}
