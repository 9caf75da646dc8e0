"""The settings as keywords that a type checker knows. A test keeps them equal to the settings."""

import os
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, TypeAlias, TypedDict

Duration: TypeAlias = float | str | timedelta
"""Seconds, or text such as "500ms", "30s" or "2h"."""

Path: TypeAlias = str | os.PathLike[str]


class PoolKeywords(TypedDict, total=False):
    """The settings that a Pool shares with a group. docs/reference.md explains each."""

    name: str
    max_jobs: int | None
    max_memory: int | str | None
    max_age: Duration | None
    grace: Duration
    kill_after: Duration
    start_timeout: Duration
    preload: bool | str | Sequence[str]
    loop: Literal["uvloop", "asyncio"]
    env: Mapping[str, str | float]
    env_file: Path | Sequence[Path]
    chdir: Path
    user: str | int | None


class GroupKeywords(PoolKeywords, total=False):
    """The settings of a group. docs/reference.md explains each."""

    run: str
    command: str | Sequence[str]
    count: int | None
    asgi: bool
    wsgi: bool
    threads: int
    access_log: bool | str
    uvicorn: Mapping[str, Any]
    bind: int | str | Sequence[int | str]
    reuse_port: bool
    ready: Literal["auto", "explicit"]
    surge: int | None
    ready_check: str | Sequence[str] | None
    stop_signal: str | int
    on_reload: Literal["replace", "keep"]
    job_timeout: Duration | None
    stall_timeout: Duration | None
    restart: Literal["on-failure", "always", "never"]
    max_restarts: int | None
    restart_window: Duration
    max_backoff: Duration
    singleton: bool
    lock: str | None
    lock_name: str | None
    lock_ttl: Duration
    cron: str | None
    timezone: str | None
    backlog_probe: str | None
    scale: str | Mapping[str, Duration] | None
    alert: str | Mapping[str, Duration] | None
    after: str | Sequence[str]
