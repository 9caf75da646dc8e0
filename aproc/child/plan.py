"""What a template was asked to run: setting the process up for it, and starting each worker."""

import os
import resource
import sys
from typing import TYPE_CHECKING, NamedTuple, NoReturn, Self

import aproc
from aproc._config.settings import GroupSettings
from aproc._host import system
from aproc._host.pidfile import TEMPLATES, WORKERS, join_family
from aproc._wire.board import Board
from aproc._wire.channel import Message
from aproc._wire.protocol import Role, label
from aproc.errors import AprocError

if TYPE_CHECKING:
    from aproc.child.loading.app import App


UPGRADED = "aproc itself has been upgraded; use `aproc restart`"


class Inheritance(NamedTuple):
    """What comes with a fork request."""

    request: Message
    all: list[int]
    row: int
    slot: int
    role: Role
    channel: int
    lifeline: int
    lifeline_hold: int
    output: list[int]  # none, one for both streams, or one each
    output_read: list[int]
    guards: list[int]
    sockets: list[int]

    @property
    def for_worker(self) -> list[int]:
        return [self.channel, self.lifeline, *self.output, *self.sockets]

    @classmethod
    def sort(cls, request: Message, fds: list[int]) -> Self:
        pipes = 3 + 2 * request["pipes"]
        guards = pipes + request["guards"]
        return cls(
            request,
            fds,
            request["row"],
            request["index"],
            Role(request["role"]),
            fds[0],
            fds[1],
            fds[2],
            fds[4:pipes:2],
            fds[3:pipes:2],
            fds[pipes:guards],
            fds[guards:],
        )


class Plan:
    def __init__(self, request: Message, fds: list[int]) -> None:
        self.request = request
        self.settings = GroupSettings.restore(request["settings"])
        self.role = Role(request["role"])
        self.board = Board(fds[0])
        os.close(fds[0])
        self._locks = fds[1:]
        self.app: App | None = None
        self.is_upgrade = request["version"] != aproc.__version__

    def is_program(self, role: Role) -> bool:
        return bool(self.settings.command) and role is not Role.PROBE

    def load(self) -> Message:
        """Get ready to fork, and say how that went."""
        try:
            # A restart tries the import first, as generation 1, and asks for no worker.
            if self.is_upgrade and self.request["number"] > 1:
                raise AprocError(UPGRADED)
            for fd in self._locks:
                join_family(fd, TEMPLATES)
            self.set_title("template")
            return {"op": "loaded", "unsafe": self._prepare()}
        except BaseException as error:
            from aproc.child.worker.stacks import describe

            return {"op": "failed", **describe(error)}

    def _prepare(self) -> str | None:
        settings = self.settings
        if settings.command:
            from aproc.child.runners import program
        if not settings.command or settings.backlog_probe:
            from aproc.child.loading.app import App
            from aproc.child.worker import process as worker

            self._run_function = worker.main
            self.app = App(settings, self.role, self.request)
        if limit := self.request["descriptor_limit"]:
            hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
        if settings.user:
            self._drop_privileges(settings.user)
        try:
            os.chdir(settings.chdir)
        except OSError as error:
            raise AprocError(f"cannot enter {settings.chdir}: {error.strerror}") from None
        os.environ["PWD"] = settings.chdir
        sys.argv[:] = self.request["argv"] or [settings.run or settings.name]
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        if settings.command:
            program.check(settings.command[0])
            self._run_program = program.main
        return self.app.prepare(self.request["preload"]) if self.app else None

    def _drop_privileges(self, user: str) -> None:
        from aproc._host import accounts

        try:
            account = accounts.look_up(user)
            accounts.become(account)
        except (OSError, ValueError) as error:
            reason = "only root can do that" if isinstance(error, OSError) else f"it {error}"
            raise AprocError(f"cannot run as user {user!r}: {reason}") from None
        os.environ.update(account.variables | self.settings.env)

    def set_title(self, kind: str) -> None:
        system.set_title(f"{kind} {self.settings.name} (generation {self.request['number']})")

    def start(self, given: Inheritance) -> NoReturn:
        """Turn a fresh fork into a worker."""
        os.setpgid(0, 0)
        system.arm_lifeline(given.lifeline)
        for fd in self._locks + given.guards:
            join_family(fd, WORKERS)
        if given.output:
            os.dup2(given.output[0], 1)
            os.dup2(given.output[-1], 2)
            for fd in given.output:
                os.close(fd)
        if self.is_program(given.role):
            self._run_program(self, given, keep=[given.lifeline, *self._locks, *given.guards])
        system.set_title(f"worker {label(self.settings.name, given.role, given.slot)}")
        self._run_function(self, given)
