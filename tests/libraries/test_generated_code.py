"""Libraries that find Python files in a folder, or write some, and load them by their paths."""

import os

from lab import kill

REVISION = "revision, down_revision = {!r}, {!r}\ndef upgrade(): pass"


def test_alembic_at_import_finds_its_revisions_after_a_refused_deploy(lab):
    lab.write("migrations/env.py", """\
        from alembic import context
        from sqlalchemy import create_engine
        with create_engine("sqlite:///db").connect() as connection:
            context.configure(connection=connection)
            with context.begin_transaction():
                context.run_migrations()
    """)  # fmt: skip
    lab.write("migrations/versions/a.py", REVISION.format("a", None))
    lab.app("""
        import sqlite3
        from alembic import command, config
        (settings := config.Config()).set_main_option("script_location", "migrations")
        command.upgrade(settings, "head")
        async def worker(ctx):
            note("at", revision=sqlite3.connect("db").execute("select * from alembic_version").fetchall())
            await idle(ctx)
    """)
    master = lab.run("app:worker", "-n", 1, "--ready", "explicit")
    versions = lab.dir / "migrations/versions"
    (versions / "a.py").rename(versions / "a_renamed.py")
    lab.write("migrations/versions/b.py", REVISION.format("b", "a"))
    lab.app("refused")
    assert master.ask("reload").returncode == 1
    kill(master.pids()[0])
    assert [each.revision for each in lab.noted("at", 2)] == [[["a"]]] * 2


def test_a_reload_brings_the_template_that_mako_has_compiled_anew(lab):
    lab.write("templates/home.html", "old")
    lab.app("""
        from mako.lookup import TemplateLookup
        lookup = TemplateLookup(["templates"], module_directory="compiled")
        async def worker(ctx):
            note("page", text=lookup.get_template("home.html").render())
            await idle(ctx)
    """)
    master = lab.run("app:worker", "-n", 1, "--ready", "explicit")
    lab.write("templates/home.html", "new")
    os.utime(lab.dir / "compiled/home.html.py", (0, 0))  # Mako compares whole seconds
    assert master.ask("reload").returncode == 0
    assert [each.text for each in lab.noted("page", 2)] == ["old", "new"]
