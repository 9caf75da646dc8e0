"""Talking to a master over its control socket. No asyncio, so that a probe stays cheap."""

import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from aproc._host import system
from aproc._host.instance import Running, locate
from aproc._wire import channel, requests
from aproc._wire.channel import Message
from aproc.cli.commands import Given
from aproc.errors import AprocError, NotRunning, Restarting

_FOR_A_SOCKET = 2.0  # seconds, for a master that is starting or is mending its files
_FOR_A_RESTART = 60.0
_FOR_AN_ANSWER = 5.0


class NoSocket(AprocError):
    """The holder of the PID file is alive, but takes no requests."""


def named_instance(given: Given) -> tuple[str | None, str | None]:
    """The name and the PID file that flags, or else variables, have given."""
    if given.get("name") or given.get("pidfile"):
        return given.get("name"), given.get("pidfile")
    return os.environ.get("APROC_NAME") or None, os.environ.get("APROC_PIDFILE")


def find(given: Given) -> Running:
    return locate(*named_instance(given))


def _connect(instance: Running, timeout: float) -> socket.socket:
    give_up = time.monotonic() + timeout
    while True:
        holder = instance.pidfile.holder()
        if not holder:
            raise NotRunning(f"{instance.name} is not running")
        if holder.is_orphan:
            raise NotRunning(f"the master is dead, and PID {holder.pid} is still draining")
        sock = socket.socket(socket.AF_UNIX)
        sock.settimeout(_FOR_AN_ANSWER)
        try:
            with system.socket_address(instance._replace(holder=holder).socket) as address:
                sock.connect(address)
            return sock
        except OSError as error:
            sock.close()
            if isinstance(error, PermissionError):
                raise AprocError(f"{instance.name} belongs to another user") from None
        if time.monotonic() > give_up or (holder.record and "socket" not in holder.record):
            raise NoSocket(f"PID {holder.pid} holds {instance.pidfile.path} but takes no commands")
        time.sleep(0.01)


def _replies(sock: socket.socket, waiting: Callable[[], None]) -> Iterator[Message]:
    decoder = channel.Decoder(requests.REPLIES, limit=sys.maxsize)
    while True:
        try:
            data = sock.recv(1 << 16)
        except TimeoutError:
            waiting()
            continue
        if not data:
            return
        yield from decoder.feed(data)


def ask(instance: Running, request: Message, waiting: Callable[[], None] = lambda: None) -> Any:
    """The outcome of a request, however long it takes. Calls `waiting` now and then meanwhile."""
    timeout = _FOR_A_SOCKET
    while True:
        try:
            return _ask_once(instance, request, waiting, timeout)
        except Restarting:
            timeout = _FOR_A_RESTART
            time.sleep(0.05)


def _ask_once(
    instance: Running, request: Message, waiting: Callable[[], None], timeout: float
) -> Any:
    accepted = False

    def on_silence() -> None:
        if not accepted:
            raise AprocError(f"the master (PID {instance.holder.pid}) does not answer")
        waiting()

    with _connect(instance, timeout) as sock:
        try:
            sock.sendall(channel.line(request))
            for reply in _replies(sock, on_silence):
                if isinstance(reply, requests.Done):
                    return reply.result
                if isinstance(reply, requests.Error):
                    error = (Restarting if reply.ask_again else AprocError)(reply.message)
                    error.exit_code, error.is_done = reply.code, reply.is_done
                    raise error
                accepted = True
                sock.settimeout(0.25)
        except ConnectionError:
            pass
    raise (AprocError if accepted else NotRunning)("the master ended before it answered")
