"""The manual as a site. Its root is the repository's, so that links are the same in both."""

import slimstep

project, release = "slimstep", slimstep.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "docs/index"
include_patterns = ["*.md", "docs/*.md"]
# Sphinx walks every other folder and follows links, and Wine keeps one to the root folder in build/.
exclude_patterns = ["gpu-report.md", "build", ".*"]
myst_heading_anchors = 4
default_role = "literal"
html_theme = "furo"

autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False


def keep_equations_as_written(app, what, name, member, options, lines):
    """An optimizer's docstring indents its equations after its first line."""
    if lines[1:2] == [""] and lines[2:] and lines[2].startswith("    "):
        lines[1:2] = ["", "::", ""]


def setup(app):
    app.connect("autodoc-process-docstring", keep_equations_as_written)
