"""`aproc logs`: the output that the master remembers. To follow it, we ask again and again."""

import time

from aproc._config import values
from aproc._text import one_line
from aproc._wire import requests
from aproc.cli.client import NoSocket, ask, find
from aproc.cli.commands import Given
from aproc.errors import NotRunning, SettingsError

_ALL = 1 << 20


def logs_command(words: list[str], given: Given) -> int:
    if len(words) > 1:
        raise SettingsError("name one group, or none for all")
    try:
        count = values.integer(0, _ALL)(given.get("lines", 50))
    except ValueError as error:
        raise SettingsError(f"--lines: {given['lines']!r:.200} {error}") from None
    instance, request = find(given), requests.Logs(next(iter(words), None), count)
    while True:
        try:
            answer = ask(instance, request)
        except (NotRunning, NoSocket):
            if not request.cursor:
                raise
            if not instance.pidfile.holder():  # with a holder, the master is only restarting
                return 0
        else:
            if answer["missed"] and request.cursor:
                print("aproc | (some lines came too fast to show)")
            for label, line in answer["lines"]:
                print(f"{label:<10} | {one_line(line.expandtabs())}")
            print(end="", flush=True)
            request = request._replace(lines=_ALL, cursor=answer["cursor"])
        if not given.get("follow"):
            return 0
        time.sleep(0.1)
