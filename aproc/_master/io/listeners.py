"""Listening sockets. The master holds them, so their queues outlive every worker."""

import errno
import os
import socket
import stat
from collections.abc import Iterable
from contextlib import suppress
from itertools import product
from typing import Any

from aproc._config.settings import GroupSettings
from aproc._wire.messages import BACKLOG
from aproc.errors import StartError

Socket = socket.socket


class Listener:
    """One address: a single socket, or with `reuse_port` one for each slot."""

    def __init__(
        self, address: str, reuse_port: bool = False, given: list[Socket] | None = None
    ) -> None:
        self.address = address
        self.reuse_port = reuse_port
        self.users = 0
        self.file: tuple[int, int] | None = None  # the Unix socket that is ours to remove
        self.sockets = dict(enumerate(given or ()))
        try:
            if not given:
                self.sockets[0] = self._bind_unix() if self.path else self._bind_first()
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise StartError(f"cannot listen on {address}: {reason}") from None

    @property
    def path(self) -> str | None:
        return self.address[5:] if self.address.startswith("unix:") else None

    @property
    def name(self) -> str:
        """The address, with the real port if it was 0."""
        return self.address if self.path else address_of(self.sockets[0])

    def socket(self, index: int) -> Socket:
        if not self.reuse_port:
            return self.sockets[0]
        if index not in self.sockets:
            first = self.sockets[0]
            self.sockets[index] = _bind_tcp(first.family, first.getsockname(), True)
        return self.sockets[index]

    def trim(self, count: int) -> None:
        """Close the queues of slots that no longer exist."""
        for index in [index for index in self.sockets if index >= count]:
            self.sockets.pop(index).close()

    def _bind_first(self) -> Socket:
        family, place = resolve(self.address)
        # With SO_REUSEPORT a bind succeeds even if another instance has the port. So a plain bind
        # is tried first.
        if self.reuse_port:
            with _bind_tcp(family, place, False, listen=False) as trial:
                place = trial.getsockname()
        return _bind_tcp(family, place, self.reuse_port)

    def _bind_unix(self) -> Socket:
        assert self.path
        path = self.path
        with suppress(FileNotFoundError):
            if not stat.S_ISSOCK(os.lstat(path).st_mode):
                raise OSError(errno.EEXIST, "it exists and is not a socket")
            with Socket(socket.AF_UNIX) as probe:
                probe.setblocking(False)
                if probe.connect_ex(path) != errno.ECONNREFUSED:
                    raise OSError(errno.EADDRINUSE, "Address already in use")
            os.unlink(path)
        # From 3.13 a worker that closes its server unlinks the name that the socket was bound to.
        # So bind to another name, and give the real one as a link.
        draft = path + "~"
        sock = Socket(socket.AF_UNIX)
        try:
            with suppress(FileNotFoundError):
                if stat.S_ISSOCK(os.lstat(draft).st_mode):
                    os.unlink(draft)
            sock.bind(draft)
            try:
                # Connecting needs write permission. Give it to all whom the umask lets read.
                readers = os.stat(draft).st_mode & 0o044
                os.chmod(draft, 0o600 | readers | readers >> 1)
                sock.listen(BACKLOG)
                os.link(draft, path)
            finally:
                os.unlink(draft)
        except BaseException:
            sock.close()
            raise
        self.file = _identify(path)
        return sock

    def close(self) -> None:
        with suppress(OSError):
            if self.path and self.file == _identify(self.path):
                os.unlink(self.path)
        self.trim(0)


def _identify(path: str) -> tuple[int, int]:
    info = os.lstat(path)
    return info.st_dev, info.st_ino


def port_of(address: str) -> str:
    return address.rpartition(":")[2]


def clash(old: GroupSettings, new: GroupSettings) -> bool:
    """Whether the old group holds a port that the new one is to bind in another way."""
    return any(
        port_of(ours) == port_of(theirs) != "0"
        and (ours, old.reuse_port) != (theirs, new.reuse_port)
        for ours, theirs in product(old.bind, new.bind)
        if not ours.startswith(("unix:", "systemd"))
    ) or (old.name == new.name and old.reuse_port != new.reuse_port and bool(old.bind))


def resolve(address: str) -> tuple[socket.AddressFamily, Any]:
    host, _, port = address.rpartition(":")
    found = socket.getaddrinfo(host.strip("[]"), int(port), type=socket.SOCK_STREAM)
    family, _, _, _, place = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, place


def _bind_tcp(family: int, place: Any, reuse_port: bool, listen: bool = True) -> Socket:
    sock = Socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if reuse_port:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        if family == socket.AF_INET6:  # so that [::] can stand beside 0.0.0.0
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        sock.bind(place)
        if listen:
            sock.listen(BACKLOG)
    except BaseException:
        sock.close()
        raise
    return sock


def address_of(sock: Socket) -> str:
    place = sock.getsockname()
    if sock.family == socket.AF_UNIX:
        return f"unix:{os.fsdecode(place)}".replace("\0", "@")
    return (
        f"[{place[0]}]:{place[1]}" if sock.family == socket.AF_INET6 else f"{place[0]}:{place[1]}"
    )


class Listeners:
    """All of a master's listeners, shared by the generations that use them."""

    def __init__(self) -> None:
        self.activated: list[tuple[str, Socket]] = []  # from systemd, with their names
        self._open: dict[str, Listener] = {}

    def take(self, group: str, address: str, reuse_port: bool) -> list[Listener]:
        activated = [
            (f"systemd:{number}", sock)
            for number, (name, sock) in enumerate(self.activated)
            if address in ("systemd", f"systemd:{name}", address_of(sock))
        ]
        if activated:
            return [self._share(key, key, False, sock) for key, sock in activated]
        if address.startswith("systemd"):
            raise StartError(f"bind is {address!r}, but systemd passed no such socket")
        key = f"{address} for {group}" if address.endswith(":0") else address
        return [self._share(key, address, reuse_port and not address.startswith("unix:"))]

    def _share(
        self, key: str, address: str, reuse_port: bool, given: Socket | None = None
    ) -> Listener:
        listener = self._open.get(key)
        if listener and listener.reuse_port != reuse_port:
            if listener.users:
                raise StartError(f"changing reuse_port on {address} needs `aproc restart`")
            self._open.pop(key).close()
        if key not in self._open:
            self._open[key] = (
                Listener(address, False, [given.dup()])
                if given
                else self._bind(address, reuse_port)
            )
        self._open[key].users += 1
        return self._open[key]

    def _bind(self, address: str, reuse_port: bool) -> Listener:
        try:
            return Listener(address, reuse_port)
        except StartError as error:
            if not (competitors := self._on_port_of(address)):
                raise
            if all(competitor.users for competitor in competitors):
                hint = f"this master has {competitors[0].address}; moving it needs `aproc restart`"
                raise StartError(f"{error.message}, as {hint}") from None
        self.close_unused(competitors)  # these are left from before a restart
        return self._bind(address, reuse_port)

    def _on_port_of(self, address: str) -> list[Listener]:
        found = [each for each in self._open.values() if port_of(each.name) == port_of(address)]
        if not found or address.startswith("unix:"):
            return found
        try:
            family = resolve(address)[0]  # IPv4 and IPv6 each have their own ports
        except (OSError, UnicodeError):
            return []
        return [each for each in found if each.sockets[0].family == family]

    def try_out(self, addresses: Iterable[str]) -> None:
        """Check that a new master could bind these addresses. Ports that we hold are skipped."""
        for address in addresses:
            if not address.startswith("systemd") and not self._on_port_of(address):
                Listener(address).close()

    def release(self, listeners: list[Listener]) -> None:
        for listener in listeners:
            listener.users -= 1
        self.close_unused(listeners)

    def close_unused(self, among: list[Listener] | None = None) -> None:
        for key, listener in list(self._open.items()):
            if not listener.users and (among is None or listener in among):
                self._open.pop(key).close()

    def hand_over(self) -> dict[str, Any]:
        """Describe the sockets for `taken_over` in the program that this process will exec."""

        def keep(sock: Socket) -> int:
            sock.set_inheritable(True)
            return sock.detach()

        return {
            "activated": [(name, keep(sock)) for name, sock in self.activated],
            "open": {
                key: (each.address, each.reuse_port, each.file, [*map(keep, each.sockets.values())])
                for key, each in self._open.items()
            },
        }

    @classmethod
    def taken_over(cls, state: dict[str, Any]) -> "Listeners":
        """Adopt the listeners after a restart.

        Call this before any child is started, or the child would inherit a port that may have to be
        bound anew.
        """

        def adopt(fd: int) -> Socket:
            os.set_inheritable(fd, False)
            return Socket(fileno=fd)

        self = cls()
        self.activated = [(name, adopt(fd)) for name, fd in state["activated"]]
        for key, (address, reuse_port, file, fds) in state["open"].items():
            listener = self._open[key] = Listener(address, reuse_port, [*map(adopt, fds)])
            listener.file = file and tuple(file)
        return self
