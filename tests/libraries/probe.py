"""Copied into each case's project: the worker function, and a way to call it with no aproc.

The app imports this before anything else. See `case.Case` for what the app defines.
"""

import json
import os
import sys

INHERITED = set(sys.modules)


def note(kind, **fields):
    with open(os.path.join(os.environ["LAB"], "notes"), "a") as file:
        file.write(json.dumps({"kind": kind, "pid": os.getpid(), **fields}) + "\n")


def mark(moment):
    """The text of an event, which says who sent it and when."""
    return f"mark-{moment}-{os.getpid()}-end"


def heard(text):
    note("heard", text=text)


async def call(name, *args):
    if function := getattr(sys.modules["app"], name, None):
        result = function(*args)
        return await result if hasattr(result, "__await__") else result
    return None


async def worker(ctx):
    import asyncio
    import signal

    loaded = {name for name in sys.modules if name.split(".")[0] not in sys.stdlib_module_names}
    tasks = []
    if hasattr(sys.modules["app"], "broadcast"):
        asyncio.get_running_loop().add_signal_handler(
            signal.SIGUSR2,
            lambda: tasks.append(asyncio.create_task(call("broadcast", mark("all")))),
        )
    await call("start")
    same, own = await call("same"), await call("own")
    await call("send", mark("live"))
    ctx.ready()
    note(
        "report",
        same=same,
        own=own or {},
        inherited=sorted(loaded & INHERITED),
        imported=sorted(loaded - INHERITED),
    )
    await ctx.wait_stop()
    await asyncio.gather(*tasks)
    await call("send", mark("last"))
    await call("stop")


def run(function):
    """Call a worker function as a plain program would, until SIGTERM."""
    import asyncio
    import signal
    from types import SimpleNamespace

    async def main():
        stop = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
        await function(SimpleNamespace(ready=lambda: None, wait_stop=stop.wait))

    asyncio.run(main())
