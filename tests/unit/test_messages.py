"""The typed channel: what is sent arrives as it was, and nothing else arrives as a message."""

import json
import os
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aproc._config.settings import GroupSettings
from aproc._wire import channel, messages, requests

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
            setup = messages.Setup("", write, [read], "", "", "", None, env, None)
            channel.send(near, *channel.encode(setup))
        decoder, received = channel.Decoder([messages.Setup]), []
        while len(received) < 2:
            received += decoder.receive(far)
        for each in received:
            with open(each.board, "wb", 0) as board, open(each.locks[0], "rb") as lock:
                assert board.write(b"!") and os.path.sameopenfile(lock.fileno(), reading.fileno())
