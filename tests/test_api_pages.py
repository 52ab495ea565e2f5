"""The API reference shows every public name, and each docstring that it shows is complete."""

import ast
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path

import pytest

import numpyro_nac as nac

ROOT = Path(__file__).parent.parent
TEXT = "\n".join(page.read_text("utf-8") for page in sorted(ROOT.glob("docs/api/*.md")))
# Each object that the reference shows, with the names of the members that it shows.
SHOWN = {
    pkgutil.resolve_name(path): re.findall(r"\w+", members)
    for path, members in re.findall(r"^::: (\S+)(?:\n +options:\n +members: (.*))?", TEXT, re.M)
}
PUBLIC = [vars(p)[name] for p in (nac, nac.plots, nac.datasets) for name in p.__all__]
DOCUMENTED = {
    f"{owner.__name__}.{name}": getattr(owner, name)
    for owner, names in SHOWN.items()
    for name in names
    if callable(getattr(owner, name))  # a property needs only a sentence
} | {member.__name__: member for member in PUBLIC if callable(member)}


def test_every_public_name_is_shown():
    assert [member for member in PUBLIC if callable(member) and member not in SHOWN] == []


def test_every_method_with_an_example_is_shown():
    """A method without an example is a hook for other parts of the package, or for NumPyro."""
    absent = [
        f"{owner.__name__}.{name}"
        for owner in filter(inspect.isclass, SHOWN)
        for name, method in inspect.getmembers(owner, inspect.isroutine)
        if method.__doc__ and "import numpyro_nac" in method.__doc__
        if not any(name in SHOWN.get(base, ()) for base in owner.__mro__)
    ]
    assert absent == []


@pytest.mark.parametrize("name", DOCUMENTED)
def test_a_docstring_has_the_sections_that_apply(name):
    member = DOCUMENTED[name]
    is_class = inspect.isclass(member)
    function = inspect.unwrap(member.__init__ if is_class else member)
    text = inspect.getdoc(member)
    sections = dict(re.findall(r"^(\w+):\n((?: .*\n?|\n)+)", text, re.M))

    assert ">>> " in sections.get("Example", "")
    if not (is_class and "Attributes" in sections and "Args" not in sections):  # not a result
        arguments = set(inspect.signature(function).parameters) - {"self"}
        if member is nac.Independence:  # Its inherited constructor takes a family's parameters.
            arguments -= {"args", "kwargs"}
        assert set(re.findall(r"^    \**(\w+):", sections.get("Args", ""), re.M)) == arguments
    if inspect.signature(function).return_annotation not in (None, "None") and not is_class:
        assert "Returns" in sections
    # A dataclass's constructor has no source, and an inherited one raises for other classes.
    if function.__code__.co_filename != "<string>" and member is not nac.Independence:
        body = ast.parse(textwrap.dedent(inspect.getsource(function)))
        if any(isinstance(node, ast.Raise) for node in ast.walk(body)):
            assert "Raises" in sections


def test_the_version_is_the_same_everywhere():
    cited = re.search(r"^version: (.*)", (ROOT / "CITATION.cff").read_text("utf-8"), re.M)
    newest = re.search(r"^## (\d.*)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.M)
    assert cited[1] == newest[1] == nac.__version__
