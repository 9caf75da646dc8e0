"""Functions for embedded supervisors and pools to run. Workers import this file."""

import asyncio
import dataclasses
import os
import threading
import time
from pathlib import Path

import aproc


def mark(name):
    with open(Path(os.environ["LAB"], "marks"), "a") as file:
        file.write(f"{name}\n")


def marks():
    path = Path(os.environ["LAB"], "marks")
    return path.read_text().split() if path.exists() else []


async def idle(ctx, word="idle"):
    mark(word)
    ctx.ready()
    await ctx.wait_stop()
    mark("drained")


async def stubborn(ctx):
    await idle(ctx)
    await asyncio.sleep(1000)


async def crash(ctx):
    raise KeyError("at boot")


async def brief(ctx):
    pass


def identity(value):
    return value


async def later(value, delay=0.0):
    return await asyncio.sleep(delay, value)


def pid(delay=0.0):
    time.sleep(delay)
    return os.getpid()


def fatal_at_50(number):
    mark(number)
    if number == 50:
        os.kill(os.getpid(), 9)
    return number


def gated(name):
    mark(name)
    while "go" not in marks():
        time.sleep(0.005)
    return os.getpid()


async def async_gated(name):
    mark(name)
    while "go" not in marks():
        await asyncio.sleep(0.005)
    return os.getpid()


async def blocking(seconds):
    time.sleep(seconds)


class Fussy(Exception):
    def __init__(self, one, two):
        super().__init__(one)


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen(Exception):
    code: int


class Empty(Exception):
    def __len__(self):
        return 0


def validate(value):
    import pydantic

    return pydantic.TypeAdapter(int).validate_python(value)


async def settle(message):
    async with message.process():
        message.taken.append(1)
        await message.deliver(1)


def throw(error):
    raise error


async def async_throw(error):
    raise error


def fragile_setup():
    assert "down" not in marks()


def misbehave(how):
    if how == "result":
        return threading.Lock()
    if how == "unloadable":
        return Unloadable()
    raise {
        "plain": KeyError("k"),
        "fussy": Fussy(1, 2),
        "locked": ValueError(threading.Lock()),
        "exit": SystemExit(3),
        "stop": StopIteration(),
    }[how]


def load_model():
    mark("setup")
    return {"pid": os.getpid()}


def broken_setup():
    raise OSError("no model")


def model_pid():
    return asyncio.run(later(aproc.setup_result()["pid"]))


def grow():
    globals()["ballast"] = b"x" * (200 << 20)
    return os.getpid()


async def greeter(ctx):
    await idle(ctx, f"{os.environ['GREETING']}-{os.environ['WHOM']}")
