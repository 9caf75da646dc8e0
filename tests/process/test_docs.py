"""The manual against the product: its code runs, its commands parse, and it leaves nothing out."""

import ast
import dataclasses
import re
import shlex
import sys

import pytest
from lab import ROOT, fixed_port, get

import aproc
from aproc._config import sources as config
from aproc._config.settings import GroupSettings, MasterSettings
from aproc.cli import main
from aproc.cli.commands import COMMANDS

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
README = (ROOT / "README.md").read_text()
REFERENCE = (ROOT / "docs/reference.md").read_text()


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def commands(text):
    lines = "".join(blocks(text, "sh")).splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("aproc ")]


def test_the_readmes_code_runs(lab):
    for source in blocks(README, "python") + blocks(README, "toml"):
        lab.write(source.split()[1].rstrip(","), source)
    outcomes, port = {}, fixed_port()
    try:
        for words in commands(README):
            outcomes[words[0]] = lab.aproc(*words, env={"PORT": str(port)}).returncode
            assert words == ["stop"] or get(port) == (200, "hello")
    finally:
        lab.aproc("stop", "--force")
    assert outcomes == dict.fromkeys(["run", "status", "reload", "scale", "stop"], 0)
    result = lab.execute([sys.executable, "host.py"])
    assert (result.returncode, result.stdout) == (0, "2432902008176640000\n2 workers\n")


def test_ci_runs_the_readmes_test_command():
    (command,) = [line for line in README.splitlines() if "pytest" in line]
    assert command in (ROOT / ".ci/run").read_text()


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
