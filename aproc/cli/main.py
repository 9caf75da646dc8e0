"""The entry point.

Loading typer takes longer than most commands do, and its memory would stay in the master. So a
command line that is plainly well formed is read here, and typer gets all the others: help,
completion and mistakes.
"""

import os
import re
import signal
import sys
from contextlib import suppress
from importlib import import_module
from typing import NamedTuple, NoReturn

from aproc.cli.commands import COMMANDS, Given
from aproc.errors import AprocError, SettingsError


class CommandLine(NamedTuple):
    """A command line that has been read, with its values not yet parsed."""

    command: str
    words: list[str]
    given: Given


def read_plain(arguments: list[str]) -> CommandLine | None:
    if not arguments or not (command := COMMANDS.get(arguments[0])):
        return None
    flags = {flag: each for each in command.options for flag in (each.flag, each.short) if flag}
    line = CommandLine(arguments[0], [], {})
    rest = iter(arguments[1:])
    for word in rest:
        flag, equals, value = word.partition("=") if word.startswith("--") else (word, "", "")
        is_step = arguments[0] == "scale" and word[1:].isdecimal()
        if (not word.startswith("-") or is_step) and command.argument:
            line.words.append(word)
        elif not (option := flags.get(flag)) or (equals and not option.metavar):
            return None
        elif not option.metavar:
            line.given[option.key] = True
        elif (text := value if equals else next(rest, None)) is None:
            return None
        elif option.metavar.endswith("..."):
            line.given.setdefault(option.key, []).append(text)
        else:
            line.given[option.key] = text
    return line


def _dispatch(arguments: list[str]) -> int:
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    ours, program = arguments[:cut], arguments[cut + 1 :]
    if ours[:1] in (["run"], ["check"], ["profile"]):  # as gunicorn and uvicorn spell it
        ours = [re.sub(r"^(-w|--workers)(=|$)", r"--count\2", word) for word in ours]
    if not (line := read_plain(ours)):
        from aproc.cli.typer_app import read

        line = read(ours)
    name, words, given = line
    if program and name == "once" and words:
        words += program
    elif program and name in ("run", "once", "check", "exec"):
        given["command"] = program
    elif program:
        raise SettingsError(f"{name} takes nothing after --")
    module = import_module(f"aproc.cli.{COMMANDS[name].module}")
    return int(getattr(module, f"{name}_command")(words, given))


def complain(error: AprocError) -> int:
    with suppress(OSError):
        print(f"aproc: {error}", file=sys.stderr)
    return error.exit_code


def main() -> NoReturn:
    # If a standard stream was left closed, the first file that we open would take its number.
    for fd in (0, 1, 2):
        try:
            os.fstat(fd)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    if sys.stdout:
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    interrupted = False
    try:
        code = _dispatch(sys.argv[1:])
        print(end="", flush=True)
    except AprocError as error:
        code = complain(error)
    except KeyboardInterrupt:
        code, interrupted = 130, True
    except BrokenPipeError:
        code = 141
    except OSError as error:  # such as a full disk under stdout
        code = complain(AprocError(str(error)))
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    if interrupted:  # a shell goes on with its script unless we die of the signal, as Python does
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        signal.raise_signal(signal.SIGINT)
    os._exit(code)  # tearing the interpreter down would take longer than the stop itself
