"""The manual's code prints what the manual says, and its links lead somewhere.

A statement that prints is followed by a quotation of its output: a comment on its last line or on
the lines below, or a text block after the code. Brackets, commas and spacing are ignored.

    0.586         a number that rounds to this
    0.30 ± 0.05   a number from a sampler or a simulation, since a seed's draws are not promised
    ...           anything
"""

import ast
import contextlib
import io
import re
from decimal import Decimal
from itertools import takewhile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]
PAGES += sorted(ROOT.glob("docs/**/*.md"))
WITH_CODE = [page for page in PAGES if "```python" in page.read_text("utf-8")]

BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)
NUMBER = r"-?\d+(?:\.\d+)?(?:\.?e[-+]?\d+)?"
TOKEN = re.compile(rf"\.\.\.|{NUMBER}(?: ± {NUMBER})?|\w+|[├└│]")


def statements(page):
    """Each top-level statement of a page's code, with what would be the quotation of its output."""
    for code, text in BLOCK.findall(page.read_text("utf-8")):
        lines, body = code.encode().splitlines(), ast.parse(code).body  # offsets count bytes
        for statement in body:
            beside = lines[statement.end_lineno - 1][statement.end_col_offset :]
            below = takewhile(lambda x: x.lstrip().startswith(b"#"), lines[statement.end_lineno :])
            comments = b"\n".join([beside, *below]).decode()
            yield statement, text if text and statement is body[-1] else comments


def run(statement, namespace):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(compile(ast.Module([statement], []), "manual", "exec"), namespace)
    return output.getvalue()


def agrees(quoted, printed):
    """Whether two tokens do."""
    value, _, tolerance = quoted.partition(" ± ")
    if not (re.fullmatch(NUMBER, value) and re.fullmatch(NUMBER, printed)):
        return quoted == printed
    last_place = Decimal(value).as_tuple().exponent
    rounding = Decimal(10) ** last_place / 2 if last_place else 0  # a whole number is exact
    return abs(Decimal(printed) - Decimal(value)) <= Decimal(tolerance or rounding)


def quotes(quotation, output):
    printed, ends = TOKEN.findall(output), {0}  # where the part that is read so far may end
    for token in TOKEN.findall(quotation):
        if token == "...":
            ends = set(range(min(ends), len(printed) + 1)) if ends else ends
        else:
            ends = {i + 1 for i in ends if i < len(printed) and agrees(token, printed[i])}
    return len(printed) in ends


def check(statement, quotation, output):
    context = f"{ast.unparse(statement)}\nis said to print\n{quotation}\nand prints\n{output}"
    assert "-inf" not in output, context
    if output:
        assert set(TOKEN.findall(quotation)) - {"..."}, context
        assert quotes(quotation, output), context


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_the_code_prints_what_the_page_says(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "manual"}
    for statement, quotation in statements(page):
        check(statement, quotation, run(statement, namespace))


@pytest.mark.parametrize(
    ("quotation", "right", "wrong"),
    [
        ("# 0.586", "0.58578644", "0.5866"),
        ("# -1.50, 2", "[-1.5  2. ]", "[1.5  2. ]"),
        ("# (50, 3)", "(50, 3)", "(50, 3, 3)"),
        ("# 0", "0.0", "0.4"),
        ("# 0.00010", "1.e-04", "1.e-05"),
        ("# 0.30 ± 0.05", "0.26", "0.36"),
        ("# 0.30 ± 0.05", "0.34", "nan"),
        ("# ... b 2.0 ...", "a 1.0\nb 2.0\nc 3.0", "a 2.0\nb 1.0\nc 2.0"),
        ("# root\n# └── a: b", "root\n└── a: b", "root\n└── a: c"),
    ],
)
def test_a_quotation_tells_right_from_wrong(quotation, right, wrong):
    assert quotes(quotation, right)
    assert not quotes(quotation, wrong)


def check_link(path, anchor):
    assert path.exists(), path
    if anchor:
        headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w\- ]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        check_link(page.parent / target if target else page, anchor)


def test_every_figure_is_saved_by_the_page_that_shows_it():
    shown = set()
    for text in (page.read_text("utf-8") for page in PAGES):
        for name in re.findall(r"\]\((?:docs/)?figures/(.*?)\)", text):
            assert f'savefig("{name}"' in text
            shown.add(name)
    assert shown == {path.name for path in ROOT.glob("docs/figures/*")}


@pytest.mark.slow
def test_the_pages_that_messages_and_notebooks_name_exist():
    files = [*ROOT.glob("numpyro_nac/**/*.py"), *ROOT.glob("notebooks/*.ipynb")]
    text = "\n".join(file.read_text("utf-8") for file in files)
    named = re.findall(r"\b(docs/[\w-]+\.md)#?([\w-]*)", text)
    assert named
    for target, anchor in named:
        check_link(ROOT / target, anchor)
