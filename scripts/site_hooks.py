"""What mkdocs.yml needs to build the site from the repository as it stands.

The site has the repository's layout, so one relative link works in both. Notebooks become Markdown
before MkDocs reads them, so that their links are checked like any other page's.
"""

import re
from pathlib import Path
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from nbconvert import MarkdownExporter

ROOT = Path(__file__).parent.parent
# The pages, and the other files that they link to.
PUBLISHED = ["*.md", "docs/**/*.*", "LICENSE", "CITATION.cff", "notebooks/*.py"]
PUBLISHED += ["notebooks/NOTICE", "numpyro_nac/datasets/NOTICE"]


class Notebook(File):
    """A notebook that counts as a page, although its name does not end in ``.md``."""

    def is_documentation_page(self) -> bool:
        return True


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Return the site's files, by their paths from the top of the repository and not from docs/."""
    site = [file for file in files if file.src_dir != config.docs_dir]  # the theme's own
    for pattern in PUBLISHED:
        for path in ROOT.glob(pattern):
            name = str(path.relative_to(ROOT))
            site.append(File(name, str(ROOT), config.site_dir, config.use_directory_urls))
    for path in ROOT.glob("notebooks/*.ipynb"):
        images = {"output_files_dir": path.stem}
        text, resources = MarkdownExporter().from_filename(str(path), images)
        # Jupyter's anchors keep their capitals, and the theme styles only tables with no class.
        text = re.sub(r"\]\(#.*?\)", lambda link: link[0].lower(), text)
        text = text.replace('<table border="1" class="dataframe">', "<table>")
        site.append(Notebook.generated(config, f"notebooks/{path.name}", content=text))
        for name, image in resources["outputs"].items():
            site.append(File.generated(config, f"notebooks/{name}", content=image))
    return Files(site)


class DoctestExamples(griffe.Extension):
    """Show an ``Example:`` section as code, which mkdocstrings does only for ``Examples:``."""

    def on_instance(self, *, obj: griffe.Object, **kwargs: Any) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)
