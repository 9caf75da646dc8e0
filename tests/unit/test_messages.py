"""The typed channel: what is sent arrives as it was, and nothing else arrives as a message."""

import json
import os
import socket
import zlib
from enum import EnumType
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aproc._config.settings import GroupSettings
from aproc._master.core.records import TreeRecord
from aproc._wire import board, channel, messages, requests

PLAIN = [*messages.FROM_TEMPLATE, *messages.TO_WORKER, *messages.FROM_WORKER, *requests.REQUESTS]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)


@given(st.sampled_from(PLAIN).flatmap(st.from_type))
def test_a_message_arrives_as_it_was_sent(message):
    (received,) = channel.Decoder([type(message)]).feed(channel.line(message))
    assert type(received) is type(message) and repr(received) == repr(message)


@given(st.sampled_from(PLAIN), st.data())
def test_what_is_decoded_has_the_types_that_it_claims(kind, data):
    fields = data.draw(st.fixed_dictionaries({}, optional=dict.fromkeys(kind._fields, JSON)))
    line = json.dumps({"op": kind.__name__.lower(), **fields}).encode() + b"\n"
    (received,) = channel.Decoder([kind]).feed(line)
    assert isinstance(received, channel.Malformed) or channel.line(received)


@pytest.mark.parametrize(
    "line",
    [
        '{"op": "exited", "worker": "1", "code": 0}',
        '{"op": "exited"}',
        '{"op": "retire", "reason": ""}',
        "[]",
    ],
)
def test_a_wrong_type_a_missing_field_or_a_strangers_message_is_malformed(line):
    assert channel.Decoder(messages.FROM_TEMPLATE).feed(line.encode() + b"\n") == [(line,)]


def test_what_an_older_release_leaves_out_has_its_default():
    line = b'{"op": "failed", "reason": "r", "from_a_later_release": 1}\n'
    assert channel.Decoder([messages.Failed]).feed(line) == [messages.Failed("r", "", 1)]
    assert GroupSettings.restore({"run": "a:b"}).singleton is False


def test_descriptors_arrive_in_their_fields_even_behind_a_long_message():
    read, write = os.pipe()
    near, far = socket.socketpair()
    with near, far, open(read, "rb") as reading, open(write, "wb"):
        for env in ({"A": "x" * 100_000}, {}):
            setup = messages.Setup(0, write, [read], "", "", "", None, env, None)
            channel.send(near, *channel.encode(setup))
        decoder, received = channel.Decoder([messages.Setup]), []
        while len(received) < 2:
            received += decoder.receive(far)
        for each in received:
            with open(each.board, "wb", 0) as board, open(each.locks[0], "rb") as lock:
                assert board.write(b"!") and os.path.sameopenfile(lock.fileno(), reading.fileno())


def shape(schema):
    if hasattr(schema, "_fields"):
        return [schema.__name__, *((k, shape(v)) for k, v in schema.__annotations__.items())]
    if isinstance(schema, EnumType):
        return [(each.name, each.value) for each in schema]
    return [shape(each) for each in get_args(schema)] or getattr(schema, "__name__", str(schema))


def test_the_protocol_is_raised_when_what_it_covers_changes_shape():
    """If this fails after a release, raise PROTOCOL. Then put the new pair of numbers here."""
    covered = [*messages.TO_TEMPLATE, *messages.FROM_TEMPLATE, *messages.TO_WORKER]
    covered += [*messages.FROM_WORKER, TreeRecord]
    cells = {name: value for name, value in vars(board).items() if type(value) is int}
    checksum = zlib.crc32(repr([[*map(shape, covered)], cells]).encode())
    assert (messages.PROTOCOL, checksum) == (2, 1778305577)
