"""systemd's two protocols for services: sd_notify(3) and sd_listen_fds(3)."""

import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from aproc._text import one_line
from aproc.timers import TimerWheel


def activated_sockets(variables: dict[str, str]) -> list[tuple[str, socket.socket]]:
    if variables.get("LISTEN_PID") != str(os.getpid()):
        return []
    names = variables.get("LISTEN_FDNAMES", "").split(":")
    found = []
    with suppress(ValueError, OSError):
        for number in range(int(variables.get("LISTEN_FDS", 0))):
            sock = socket.socket(fileno=3 + number)
            sock.set_inheritable(False)
            found.append((names[number] if number < len(names) else "", sock))
    return found


class Notifier:
    """Sends systemd's notifications. It does nothing unless NOTIFY_SOCKET is set."""

    def __init__(self, variables: dict[str, str], describe: Callable[[], str]) -> None:
        address = variables.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._describe = describe
        self._status = ""
        self._watchdog = 0.0
        ours = variables.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        if ours and variables.get("WATCHDOG_USEC", "").isdecimal():
            self._watchdog = int(variables["WATCHDOG_USEC"]) / 1e6

    def keep_up(self, wheel: TimerWheel) -> None:
        if self._address:
            self._report()
            wheel.every(min(self._watchdog / 3 or 2, 2), self._report)

    def _report(self) -> None:
        if self._watchdog:
            self._send("WATCHDOG=1")
        else:
            self._send()  # only the status, if that has changed

    def ready(self) -> None:
        self._send("READY=1")

    def reloading(self) -> None:
        self._send("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def stopping(self) -> None:
        self._send("STOPPING=1")

    def _send(self, *lines: str) -> None:
        if not self._address:
            return
        if (status := one_line(self._describe())) != self._status:
            self._status, lines = status, (*lines, f"STATUS={status}")
        if lines:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
                sock.sendto(os.fsencode("\n".join(lines)), socket.MSG_DONTWAIT, self._address)
