"""Reads the code blocks of a page of the manual."""

import re
import shlex


def all_blocks(text):
    """Each block in order, as its language and its text."""
    return re.findall(r"^```(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def blocks(text, language):
    return [source for kind, source in all_blocks(text) if kind == language]


def file_name(source):
    """A block that the reader should save begins with a comment that names its file."""
    return source.split()[1].rstrip(",")


def commands(text, language="sh"):
    """The arguments of each aproc command."""
    lines = "".join(blocks(text, language)).splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("aproc ")]
