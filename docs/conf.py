"""Builds the manual as a site: `sphinx-build -W -c docs . build/site`, from the top folder.

The pages are plain Markdown, so that they also read well on a code host. The README is the front
page, and the site's navigation is made from the table of pages in it.
"""

import re

project = "aproc"
extensions = ["myst_parser"]
root_doc = "README"
include_patterns = ["*.md", "docs/*.md", "examples/shop/README.md"]
myst_heading_anchors = 4
html_theme = "furo"
html_title = "aproc"


def add_navigation(app, name, source):
    if name == root_doc:
        pages = re.findall(r"^\| \[.*?\]\((\S+)\.md\)", source[0], re.MULTILINE)
        source[0] += "\n```{toctree}\n:hidden:\n\n" + "\n".join(pages) + "\n```\n"


def setup(app):
    app.connect("source-read", add_navigation)
