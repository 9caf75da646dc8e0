"""aproc's own parsers give a result or a short error of their own, whatever they are fed."""

import ast
import asyncio
import itertools
import json
import os
import pickle
import random
import select
import shlex
import socket
import sys
import sysconfig
import tempfile
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aproc._child.compat.tasks import How
from aproc._child.drain import shapes
from aproc._config import procfile, sources, values, variables
from aproc._config.schedule import Schedule, check_expression, check_zone
from aproc._config.settings import GroupSettings, MasterSettings
from aproc._master.process.wiring import NotifySocket
from aproc._wire import channel, frames, messages, pinned, requests
from aproc.errors import SettingsError

CHARACTERS = st.characters(codec="utf-8", exclude_characters="\0")
TEXT = st.text(CHARACTERS, max_size=12)
NAME = st.text("ABC", min_size=1, max_size=2).map("FUZZ_".__add__)


def soup(*pieces, size=8):
    """Text that is mostly these pieces, and so gets past a parser's first look."""
    piece = st.sampled_from(pieces)
    return st.lists(
        st.one_of(piece, piece, piece, st.text(CHARACTERS, max_size=2)), max_size=size
    ).map("".join)


def outcome(parse, *args):
    """The result, or None after an error that is fit to show."""
    try:
        return parse(*args)
    except SettingsError as error:
        assert 0 < len(str(error)) < 1500 and "Traceback" not in str(error)
        return None


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads a directory that has just these files."""
    for key in [key for key in os.environ if key.startswith("APROC_") or key == "PORT"]:
        monkeypatch.delenv(key)

    def load(files):
        for old in tmp_path.iterdir():
            old.unlink()
        for name, content in files.items():
            (tmp_path / name).write_bytes(content if type(content) is bytes else content.encode())
        return sources.load([], {}, str(tmp_path))

    return load


def check_config(config):
    """What was accepted can be sent to a template, and given to a new process."""
    for group in config.groups if config else ():
        sent = json.dumps(vars(group))
        assert json.dumps(vars(GroupSettings.restore(json.loads(sent)))) == sent
        for word in [*group.env, *group.env.values(), *(group.command or ()), group.chdir]:
            assert isinstance(word, str) and b"\0" not in os.fsencode(word)
        assert all(key and "=" not in key for key in group.env)


# Config files.

REFERENCES = ("${", "}", "$", "$${", ":-", "FUZZ_A", "${FUZZ_A}", "${APROC_WORKER_INDEX}")
DOTENV = soup(*REFERENCES, "FUZZ_A=", "PORT=", "=", "export ", "\n", "\r", *"'\"\\# 5²", size=12)
WORDS = soup(
    *REFERENCES,
    *("app:work", "app:make(", ")", "none", "auto", "true", "unix:", "redis://", "systemd", "~"),
    *("min=", "max=", "1e999", "9" * 30, "10", "ms", "G", "root", "UTC", "@daily", "* ", ".env"),
    *"0-+.,:/=[]{}'\"\\ \n\0²",
    size=5,
)
SCALAR = WORDS | st.integers() | st.floats() | st.booleans() | st.dates() | st.times()
KEY = st.sampled_from(["min", "max", "per_worker", "above", "for", "call", "A"]) | WORDS
VALUE = st.recursive(
    SCALAR,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEY, inner, max_size=3),
    max_leaves=4,
)


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{toml(key)} = {toml(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml, value)) + "]"
    if isinstance(value, str):
        return '"' + "".join(f"\\U{ord(each):08x}" for each in value) + '"'
    return str(value).lower()


def document(table):
    return "".join(f"{toml(key)} = {toml(value)}\n" for key, value in table.items())


@settings(max_examples=200)
@given(
    st.sampled_from([{"run": "app:work"}, {"command": "sleep 1"}, {"run": "a:b", "asgi": True}]),
    st.dictionaries(st.sampled_from(sorted(GroupSettings.fields)), VALUE, max_size=2),
    st.just("one") | WORDS,
)
def test_any_group_is_loaded_or_refused(load, base, more, name):
    text = document({"workers": {name: base | more}})
    check_config(outcome(load, {"aproc.toml": text, ".env": "FUZZ_A=1"}))


@settings(max_examples=200)
@given(st.sampled_from([*MasterSettings.fields, "env", "env_file", "workers", "tool"]) | KEY, VALUE)
def test_any_setting_of_the_master_is_loaded_or_refused(load, key, value):
    text = document({"workers": {"one": {"run": "app:work"}}, key: value})
    check_config(outcome(load, {"aproc.toml": text}))


@given(
    st.sampled_from(["aproc.toml", "pyproject.toml", "Procfile"]),
    st.binary(max_size=30)
    | soup(
        "[workers.a]\n", "[tool.aproc]\n", "[[workers]]\n", 'run="a:b"\n', *"a.=[]{}'\"\n\ufeff"
    ),
)
def test_any_bytes_in_a_config_file_are_loaded_or_refused(load, name, content):
    check_config(outcome(load, {name: content}))


@settings(max_examples=200)
@given(soup("web: ", "release: ", "a: b\n", "$PORT", "exec", *":#'\"\\;& \t\r\n\xa0"), DOTENV)
def test_any_procfile_with_any_dotenv_is_loaded_or_refused(load, text, dotenv):
    check_config(outcome(load, {"Procfile": text, ".env": dotenv}))
    check_config(outcome(load, {"Procfile": "web: serve", ".env": dotenv}))


GROUP = '[workers.one]\nrun = "app:work"\n'
ODDITIES = {
    "a word that is 0": {"aproc.toml": '[workers.one]\ncommand = ["sleep", 0]'},
    "a name with an =": {"Procfile": "web: serve", ".env": "'a=b'=1"},
    "a huge port": {"Procfile": "web: serve", ".env": "PORT=" + "9" * 5000},
    "a huge count": {"aproc.toml": GROUP + "count = 0x" + "f" * 5000},
    "a huge user": {"aproc.toml": GROUP + "user = " + "9" * 20},
    "a huge group": {"aproc.toml": GROUP + f'user = "0:{"9" * 20}"'},
    "a huge argument": {"aproc.toml": f'[workers.one]\nrun = "app:make({"9" * 400} + 1j)"'},
    "a long key": {"aproc.toml": GROUP + "x" * 5000 + " = 1"},
    "a deep table": {"aproc.toml": GROUP + "env = " + f"{{{'a.' * 30}a = " * 40 + "1" + "}" * 40},
}


@pytest.mark.parametrize("oddity", ODDITIES)
def test_what_chance_would_seldom_write_is_refused_too(load, oddity):
    assert outcome(load, ODDITIES[oddity]) is None


@given(
    st.dictionaries(
        st.just("web") | st.text("abé1_.-", min_size=1, max_size=4),
        TEXT.map(lambda text: text.replace("\n", "").strip()).filter(bool),
        min_size=1,
    ),
    st.sampled_from(["\n", "\r\n", "\n\n# a: comment\n"]),
)
def test_a_procfile_keeps_each_command_and_gives_each_a_port(load, tmp_path, commands, between):
    text = between.join(f"{name}: {command}" for name, command in commands.items())
    groups = procfile.table_of(text, str(tmp_path))["workers"]
    assert {name: group["command"] for name, group in groups.items()} == commands
    ports = {name: group["env"]["PORT"] for name, group in groups.items()}
    assert len(set(ports.values())) == len(commands) and ports.get("web", 5000) == 5000


# Variables.

LOOKS_LIKE_MORE = st.sampled_from(["007", "1e3", "1.10", "true", "none", "[1]", "${FUZZ_A}", ""])


@given(st.dictionaries(NAME, LOOKS_LIKE_MORE | TEXT))
def test_values_in_a_dotenv_file_stay_text(tmp_path, wanted):
    wanted = {key: value.replace("${", "$") for key, value in wanted.items()}
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "\r": "\\r"})
    lines = [f'{key}="{value.translate(escapes)}" \n' for key, value in wanted.items()]
    (path := tmp_path / ".env").write_bytes("".join(lines).encode())
    assert variables.from_files([str(path)]) == wanted


def test_single_quotes_in_a_dotenv_file_keep_a_reference_as_text(tmp_path):
    (path := tmp_path / ".env").write_text("# a=b\nA=1\n\nexport B = 'x${A}'\nC=\"'${A}\"\n")
    assert variables.from_files([str(path)]) == {"A": "1", "B": "x${A}", "C": "'1"}


@given(LOOKS_LIKE_MORE | soup(*REFERENCES))
def test_what_a_variable_holds_is_put_in_as_text_and_not_read_again(value):
    table = {"env": {"A": "${FUZZ_B}"}, "command": ["<${FUZZ_B}>"], "release": "${FUZZ_B}"}
    filled = variables.fill(table, {"FUZZ_A": "no", "FUZZ_B": value}, "")
    assert filled == table | {"env": {"A": value}, "command": [f"<{value}>"]}
    assert values.environment(filled["env"]) == {"A": value}


@given(soup(*REFERENCES))
def test_any_reference_is_filled_or_refused_and_any_can_be_escaped(text):
    filled = outcome(variables.fill, {"name": text}, {"FUZZ_A": "1"}, "")
    assert filled is None or isinstance(filled["name"], str)
    assert variables.fill({"name": text.replace("${", "$${")}, {}, "") == {"name": text}


# Values.


@given(st.lists(st.integers(0, 999), min_size=4, max_size=4), st.sampled_from(["", " "]))
def test_the_parts_of_a_duration_add_up(parts, gap):
    text = gap.join(f"{number}{gap}{unit}" for number, unit in zip(parts, "dhms", strict=True))
    days, hours, minutes, seconds = parts
    assert values.duration(text) == ((days * 24 + hours) * 60 + minutes) * 60 + seconds


@given(st.lists(soup(*"'\"\\$`;&|*~# \n"), max_size=3))
def test_a_quoted_command_keeps_its_words(arguments):
    words = ["program", *(each.replace("\xa0", " ") for each in arguments)]
    assert values.command(shlex.join(words)) == values.command(words) == words


@given(st.lists(st.integers() | TEXT | st.none()), st.dictionaries(NAME, TEXT | st.booleans()))
def test_a_factory_gets_the_literals_that_were_written(args, keywords):
    written = [*map(repr, args), *(f"{key}={value!r}" for key, value in keywords.items())]
    target = values.Target.of(values.target(f"shop/app.py:make({', '.join(written)})"))
    assert target[:2] == ("shop/app.py", "make") and target.arguments() == (args, keywords)


# Schedules.

FIELD = st.just("*") | soup("*", "/", "-", ",", "#", "L", "W", "sun", "feb", *"01257", "31", size=3)


def field(low, high):
    number = st.integers(low, high)
    listed = st.lists(number.map(str), min_size=1, max_size=3).map(",".join)
    return st.just("*") | listed | st.integers(1, high).map("*/{}".format)


ZONE = st.sampled_from(["UTC", "Europe/Berlin", "Australia/Lord_Howe", "America/Santiago"])
# The night of a change of the clocks in each of those zones, and any other time.
CHANGES = [1774746000, 1792890000, 1775314800, 1791041400, 1775358000, 1788667200]
MOMENT = st.integers(10**9, 4 * 10**9) | st.builds(
    int.__add__, st.sampled_from(CHANGES), st.integers(-7200, 7200)
)


@settings(max_examples=300)
@given(st.lists(FIELD, min_size=5, max_size=6).map(" ".join) | TEXT, ZONE, MOMENT)
def test_any_cron_expression_is_refused_or_comes_due(text, zone, now):
    if parsed := outcome(GroupSettings.parse, {"cron": text}, str):
        assert check_expression(parsed["cron"]) == parsed["cron"]
        assert Schedule(parsed["cron"], zone, now).next > now


@given(field(0, 59), field(0, 59), field(0, 23), ZONE, MOMENT)
def test_each_tick_comes_once_and_in_order(second, minute, hour, zone, now):
    schedule = Schedule(check_expression(f"{second} {minute} {hour} * * *"), zone, now)
    for _ in range(5):
        tick = schedule.next
        assert now < tick < now + 49 * 3600
        assert schedule.due(tick - 0.001) is None and schedule.due(tick) == tick
        assert schedule.due(tick) is None
        if second[0] != "*":
            assert str(datetime.fromtimestamp(tick).second) in second.split(",")
        now = tick


@settings(max_examples=25)  # a miss reads every zone that there is
@given(soup("Europe", "paris", "UTC", "zone.tab", "..", "/", "x" * 300, size=3))
def test_any_time_zone_is_refused_or_can_be_used(name):
    if parsed := outcome(GroupSettings.parse, {"timezone": name}, str):
        assert check_zone(parsed["timezone"]) == parsed["timezone"]
        assert Schedule("0 0 * * *", parsed["timezone"], 10**9).next > 10**9


# Reading loops from their source.

HOW = {ast.Await: [How.AWAIT], ast.AsyncFor: [How.NEXT], ast.AsyncWith: [How.ENTER, How.EXIT]}
HOW[ast.Yield] = [How.YIELD]


def places_in(tree):
    """Each point at which a task could be suspended, with what has run before it."""
    for node in ast.walk(tree):
        for child in ast.iter_child_nodes(node):
            child.parent = node
    for function in (node for node in ast.walk(tree) if isinstance(node, ast.AsyncFunctionDef)):
        for node in shapes.walk(function.body):
            for how in HOW.get(type(node), ()):
                yield node, shapes.levels_of(node, how)


def read_everywhere(tree):
    """Check what is said of each such point. Returns how many there are."""
    places = list(places_in(tree))
    for node, (outermost, *inner) in places:
        assert outermost.loop is None and shapes.is_last(node) in (True, False)
        assert all(each.loop.lineno <= node.lineno <= each.loop.end_lineno for each in inner)
    return len(places)


@pytest.mark.parametrize("name", ["base_events", "streams", "tasks", "locks", "staggered"])
def test_every_await_in_asyncio_can_be_read(name):
    path = Path(sysconfig.get_path("stdlib"), "asyncio", f"{name}.py")
    assert read_everywhere(ast.parse(path.read_bytes()))


def block(head, body):
    return [head, *(f"    {line}" for line in body)]


EXPRESSION = st.recursive(
    st.sampled_from(["item", "batch", "True", "self.queue", "()", "(yield)", "pop()"]),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(
            [
                *("(await {})", "(await pop({}))", "(await sleep({}))", "(await connect({}))"),
                *("(await wait_for({}, {}))", "{}.get({})", "{}[{}]", "({})(*{})", "(item := {})"),
                *("batch.append({})", "batch.clear()", "(lambda: {})", "({} and\n{})"),
                *("[{} async for item in {}]", "TaskGroup()", "f'{{item}}'.join({})"),
            ]
        ),
        inner,
        inner,
    ),
    max_leaves=3,
)
SIMPLE = st.builds(
    str.format,
    st.sampled_from(["{}", "item = {}", "batch: list = {}", "return {}", "break", "continue"]),
    EXPRESSION,
)
HEADS = st.sampled_from(
    [
        *(["while True:"], ["while {}:"], ["while {}:", "else:"], ["if {}:", "else:"]),
        *(["for item in {}:"], ["async for item in {}:"], ["async for item in {}:", "else:"]),
        *(["with {}:"], ["async with {}:"], ["async with lock, {} as item:"]),
        *(["try:", "except {}:", "else:"], ["try:", "finally:"], ["try:", "except* {}:"]),
        *(["async def inner(item={}):"], ["class Inner({}):"]),
    ]
)
BODY = st.recursive(
    st.lists(SIMPLE, min_size=1, max_size=2),
    lambda inner: (
        st.builds(list.__add__, inner, inner)
        | st.builds(
            lambda heads, value, body: [
                x for head in heads for x in block(head.format(value), body)
            ],
            HEADS,
            EXPRESSION,
            inner,
        )
    ),
    max_leaves=4,
)


@given(BODY)
def test_every_await_in_any_function_can_be_read(body):
    read_everywhere(ast.parse("\n".join(block("async def worker(ctx):", [*body, "await end()"]))))


@given(BODY, st.sampled_from(["await work(item)", "await item.ack()", "await db.save(item)"]))
def test_whatever_else_a_turn_does_the_work_on_its_item_is_in_hand(body, work):
    turn = ["item = await pop()", *body, work, "count()"]
    source = "\n".join(block("async def worker(ctx):", block("while True:", turn)))
    last = source.count("\n")
    (levels,) = [levels for node, levels in places_in(ast.parse(source)) if node.lineno == last]
    assert ("item",) in levels[-1].awaited


# What crosses between processes.

MESSAGES = [*messages.TO_TEMPLATE, *messages.FROM_TEMPLATE, *messages.FROM_WORKER]
MESSAGES += [*messages.TO_WORKER, *requests.REQUESTS]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=3,
)


def pieces_of(data, cuts):
    edges = sorted({0, len(data), *(cut % (len(data) + 1) for cut in cuts)})
    return [data[start:end] for start, end in itertools.pairwise(edges)]


@settings(max_examples=200)
@given(st.sampled_from(MESSAGES), st.data())
def test_any_json_is_a_message_or_malformed_and_spoils_no_other(kind, data):
    keys = st.sampled_from(["op", "fds", *kind._fields])
    fields = data.draw(st.dictionaries(keys, JSON, max_size=3))
    value = data.draw(st.just({"op": kind.__name__.lower()} | fields) | JSON)
    lines = json.dumps(value).encode() + b"\n" + channel.line(requests.Stop(True))
    first, second = channel.Decoder([kind, requests.Stop]).feed(lines)
    assert type(first) in (kind, channel.Malformed) and second == requests.Stop(True)


@given(st.lists(st.integers(0, 30), max_size=5), st.lists(st.integers(0), max_size=4))
def test_a_line_is_refused_exactly_if_it_passes_the_limit(lengths, cuts):
    decoder, received = channel.Decoder([], limit=20), []
    with suppress(ValueError):
        for piece in pieces_of(b"".join(b"x" * length + b"\n" for length in lengths), cuts):
            received += decoder.feed(piece)
    assert (len(received) == len(lengths)) == (max(lengths, default=0) <= 20)


PATH = st.binary(max_size=8).map(os.fsdecode)
STAMP = st.lists(st.integers(0, 2**64), max_size=4).map(tuple)


@given(st.dictionaries(PATH, st.tuples(STAMP, st.binary())), st.dictionaries(PATH, st.lists(PATH)))
def test_pinned_sources_are_read_as_they_were_written(files, folders):
    with tempfile.TemporaryFile() as file:
        entries = [(path, *each) for path, each in files.items()]
        pinned.write(file.fileno(), {}, entries[::2], {}, final=False)
        kept = pinned.Pinned(file.fileno()).files
        pinned.write(file.fileno(), kept, entries[1::2], folders, final=True)
        found = pinned.Pinned(file.fileno())
        assert {path: (each[2], found.source(path)) for path, each in found.files.items()} == files
        assert found.folders == folders


# Round the sizes at which the packer and the reader change their ways.
LENGTH = st.integers(0, 40) | st.integers(65_480, 65_560) | st.integers(0, 200_000)


@given(
    st.lists(st.tuples(st.integers(0, 2**64 - 1), st.integers(0, 5), LENGTH), max_size=5),
    st.lists(st.integers(0), max_size=6),
)
def test_frames_arrive_whole_wherever_the_stream_is_cut(calls, cuts):
    packer, stream, sent = frames.Packer(), b"", []
    for number, kind, length in calls:
        sent.append((number, kind, random.Random(number).randbytes(length)))
        body = b"".join(packer.pack(sent[-1][2]))
        stream += frames.HEADER.pack(number, kind, len(body)) + body
    near, far = socket.socketpair()
    with near, far:
        reader, received = frames.Reader(far), []
        for piece in pieces_of(stream, cuts):
            while piece:
                piece = piece[near.send(piece, socket.MSG_DONTWAIT) :]
                with suppress(BlockingIOError):
                    while True:
                        received += [(*each[:2], pickle.loads(each[2])) for each in reader.read()]
        near.close()
        with pytest.raises(EOFError):
            reader.read()
    assert received == sent


NOTICE = st.sampled_from([b"READY=0", b"READY=11", b"STATUS=READY=1", b" READY=1", b"WATCHDOG=1"])
OTHER_LINES = st.lists(NOTICE | st.binary(max_size=9).filter(lambda b: b"READY=1" not in b))


@pytest.mark.skipif(sys.platform != "linux", reason="an abstract socket")
@given(OTHER_LINES, st.booleans(), OTHER_LINES)
def test_only_a_whole_line_of_ready_makes_a_program_ready(before, is_ready, after):
    async def count_of_calls():
        calls = []
        notify = NotifySocket(lambda: calls.append(None))
        with closing(notify), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.connect(notify.name.replace("@", "\0"))
            sock.send(b"\n".join([*before, *[b"READY=1"] * is_ready, *after]))
            while select.select([notify._sock], [], [], 0)[0]:
                await asyncio.sleep(0)
        return len(calls)

    assert asyncio.run(count_of_calls()) == is_ready
