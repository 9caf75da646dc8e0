"""The manual against the product: its code compiles, its commands parse, and it leaves nothing out."""

import ast
import dataclasses
import re
import runpy

import pytest
from lab import ROOT
from manual import blocks, commands

import aproc
from aproc._config import sources as config
from aproc._config.settings import GroupSettings, MasterSettings
from aproc.cli import main
from aproc.cli.commands import COMMANDS

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
REFERENCE = (ROOT / "docs/reference.md").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_is_valid_and_its_links_lead_somewhere(page, tmp_path):
    text = page.read_text()
    for source in blocks(text, "python"):
        compile(source, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    (tmp_path / ".env").write_text("DATA=/srv")
    for source in blocks(text, "toml"):
        (tmp_path / "aproc.toml").write_text(source)
        assert config.load([], {}, str(tmp_path)).groups
    for words in commands(text):
        assert main.read_plain(words[: words.index("--")] if "--" in words else words), words
    for name in re.findall(r"`aproc\.(?!toml)(\w+)", text):
        assert hasattr(aproc, name)
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_reference_has_every_setting_with_its_default():
    rows = dict(re.findall(r"^\| `(\w+)` \|([^|]*)\|", REFERENCE, re.MULTILINE))
    for key, field in (GroupSettings.fields | MasterSettings.fields).items():
        assert key in rows
        if field.default:
            assert field.parse(rows[key].strip(' `"')) == field.default


def test_the_reference_has_every_command_option_and_field():
    for name, command in COMMANDS.items():
        assert f"`aproc {name}" in REFERENCE
        for option in command.options:
            assert option.flag in REFERENCE or f"`{option.key}`" in REFERENCE
    for report in (aproc.Status, aproc.GroupStatus, aproc.WorkerStatus):
        for field in dataclasses.fields(report):
            assert f"`{field.name}`" in REFERENCE


def test_the_api_page_is_up_to_date_and_has_every_public_name():
    page = (ROOT / "docs/api.md").read_text()
    assert page == runpy.run_path(ROOT / "docs/make_api.py")["render"](), "run docs/make_api.py"
    for module in (aproc, aproc.redis, aproc.testing):
        for name in module.__all__:
            assert f"### {module.__name__}.{name}\n" in page
