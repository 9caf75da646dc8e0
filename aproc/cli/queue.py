"""`aproc queue`: a queue's backlog and dead letters, from a shell. It needs no master."""

import asyncio
import json
from typing import Any

from aproc._child.loading import importing
from aproc._child.worker.stacks import failure_of
from aproc._config import values
from aproc._text import one_line, plural, redact
from aproc.cli import table
from aproc.cli.commands import Given
from aproc.cli.execute import enter_a_group
from aproc.errors import AprocError, SettingsError

_ACTIONS = ("dead", "replay", "purge")
_MOST_LISTED = 1000


def queue_command(words: list[str], given: Given) -> int:
    if not words or ":" not in words[0]:
        raise SettingsError("name a queue, like: aproc queue app:queue")
    target, action, ids = words[0], words[1] if words[1:] else None, words[2:]
    if action and action not in _ACTIONS:
        raise SettingsError(f"there is no action {action!r}{values.nearest(action, _ACTIONS)}")
    if ids and action == "dead":
        raise SettingsError("dead takes no ids")
    enter_a_group(given, values.Target.of(target).source)
    queue = _find(target)
    from aproc._redis import TROUBLE, close, explain

    async def carry_out() -> None:
        try:
            if action in ("replay", "purge"):
                await _remove(queue, action, ids)
            else:
                show = _list if action else _summarise
                await show(queue, bool(given.get("json")))
        except TROUBLE as error:
            reason = explain(error, queue.client)
            raise AprocError(redact(f"cannot use the queue {queue.name}: {reason}")) from None
        finally:
            await close(queue.client)

    asyncio.run(carry_out())
    return 0


def _find(target: str) -> Any:
    try:
        from aproc.redis.queues import Queue

        importing.set_path(None, None)
        found = importing.resolve(target)
    except Exception as error:
        failure = failure_of(error)
        raise AprocError(
            redact(f"cannot import {target}: {failure.reason}"), failure.trace
        ) from None
    if not isinstance(found, Queue):
        raise SettingsError(f"{target} is a {type(found).__name__}, not a Stream or a ListQueue")
    return found


async def _summarise(queue: Any, as_json: bool) -> None:
    backlog, age = await queue.backlog(), await queue.oldest_age()
    dead = await queue._count_dead()
    if as_json:
        names = {"name": queue.name, "group": queue.group}
        print(json.dumps(names | {"backlog": backlog, "oldest_age": age, "dead": dead}))
        return
    print(one_line(f"{queue.name}, as the group {queue.group} sees it"))
    print(f"  backlog: {backlog:,}")
    if age:
        print(f"  oldest item: {table.span(age)} old")
    else:
        print(f"  oldest item: {'not known' if backlog else 'none'}")
    print(f"  dead letters: {dead:,}")


async def _list(queue: Any, as_json: bool) -> None:
    letters = await queue.dead(limit=_MOST_LISTED)
    for letter in letters:
        data = _as_text(letter.data)
        if as_json:
            print(json.dumps({"id": letter.id, "error": letter.error, "data": data}))
        else:
            print(one_line(f"{letter.id}  {letter.error or '(no reason was kept)'}"))
            print(f"    {one_line(str(data)[:200])}")
    if not as_json and len(letters) in (0, _MOST_LISTED):
        print(f"these are the oldest {_MOST_LISTED:,}" if letters else "there are no dead letters")


def _as_text(data: Any) -> Any:
    if isinstance(data, dict):
        return {_as_text(key): _as_text(value) for key, value in data.items()}
    return data.decode(errors="backslashreplace") if isinstance(data, bytes) else data


async def _remove(queue: Any, action: str, ids: list[str]) -> None:
    removed = await queue._remove_dead(action, ids or None)
    print(f"{'replayed' if action == 'replay' else 'purged'} {plural(len(removed), 'dead letter')}")
    if missing := [each for each in ids if each not in removed]:
        raise AprocError(one_line(f"there is no dead letter with the id {', '.join(missing)}"))
