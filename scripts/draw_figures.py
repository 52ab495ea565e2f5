"""Redraw docs/figures by running the code on the manual's pages.

A page that shows ``figures/NAME.png`` has code that saves ``NAME.png``. Name the pages to redraw,
such as ``README.md``, or name none to redraw them all.
"""

import contextlib
import re
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent


def redraw(page: Path) -> None:
    """Run a page's code if it shows any figures, and store those with few colours, to be small."""
    text = page.read_text("utf-8")
    names = re.findall(r"\]\((?:docs/)?figures/(.*?)\)", text)
    if not names:
        return
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        exec("\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", text)), {"__name__": "manual"})
        plt.close("all")
        for name in names:
            image = Image.open(name).convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE)
            image.save(ROOT / "docs/figures" / name, optimize=True)


if __name__ == "__main__":
    for page in map(Path, sys.argv[1:] or [ROOT / "README.md", *ROOT.glob("docs/*.md")]):
        redraw(page)
