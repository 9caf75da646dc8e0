"""What a master writes down for the master that `aproc restart` turns it into.

The exec keeps the process, its children and its open descriptors, and loses only the Python
objects. These records hold what it takes to build those again. They are read only by a master of
the same `PROTOCOL`, so they can change freely with that number.
"""

from typing import Any, NamedTuple

from aproc._life.life import Life
from aproc._life.verdicts import Exit
from aproc._wire.channel import Fd


class LinkRecord(NamedTuple):
    """The master's end of a child's channel. Bytes are given as Latin-1 text."""

    fd: Fd
    unread: str  # the start of a message whose end has not arrived
    unsent: list[str]


class PipeRecord(NamedTuple):
    """A pipe that brings a child's output."""

    fd: Fd
    unfinished_line: str


class TemplateRecord(NamedTuple):
    """A template. One that has died is kept for its board, while any of its workers lives."""

    pid: int
    name: str
    kill_after: float
    board: Fd
    link: LinkRecord | None  # None if the template is dead or has hung up
    lifeline: Fd | None  # None if it is dead
    pipes: list[PipeRecord]


class GenerationRecord(NamedTuple):
    """One version of a group. A retired one is kept while any of its workers lives."""

    id: int
    number: int
    settings: dict[str, Any]
    kind: str
    python: str
    environment: dict[str, str]
    directory: str
    template: int | None  # its PID; None if the generation has none now
    sources: Fd | None
    tls: dict[str, str]


class WiringRecord(NamedTuple):
    """The descriptors that the master holds for one worker."""

    link: LinkRecord | None
    lifeline: Fd
    pipes: list[PipeRecord]
    notify: Fd | None


class WorkerRecord(NamedTuple):
    """One live worker."""

    id: int
    pid: int
    generation: int  # its id
    template: int  # its PID
    row: int
    slot: int
    group_count: int
    life: Life
    wiring: WiringRecord
    drain_began_at: float
    trouble: str | None
    called_off: bool


class GuardRecord(NamedTuple):
    """A guard that is held: its PID files by path, and its lease in Redis if it has one."""

    files: dict[str, list[Fd]]
    lease: str | None = None  # the value of the key
    renewed_at: float = 0.0


class SlotRecord(NamedTuple):
    """One place in a service."""

    worker: int | None  # its id
    is_done: bool
    restarts: int
    last_exit: Exit | None
    failures: int
    short_lives: list[float]


class GroupRecord(NamedTuple):
    """One group. The fields after `workers` are for one sort of group each."""

    generation: int  # its id
    wanted: str
    totals: dict[str, int]
    last_outcome: str | None
    workers: list[WorkerRecord]
    group_count: int = 1
    milestone: int = 0  # how far its workers are known to get
    slots: list[SlotRecord] | None = None
    guard: GuardRecord | None = None
    guard_key: str | None = None
    next_run: float | None = None


class TreeRecord(NamedTuple):
    """All that one master supervises."""

    next_id: int
    templates: list[TemplateRecord]
    generations: list[GenerationRecord]
    groups: list[GroupRecord]
    helpers: list[WorkerRecord]
    output: list[list[Any]]  # what `aproc logs` shows: a time, a group, a label and some lines
