"""uvicorn's configuration, from a group's settings."""

import inspect
import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

from aproc._child.compat import cpython
from aproc._child.compat.uvicorn import LARGEST_HEAD, Config
from aproc._child.http import limits
from aproc._child.http.access_log import AccessLog
from aproc._child.plan import Plan
from aproc._child.worker.logger import make_formatter
from aproc._config.values import nearest
from aproc._host import system
from aproc.errors import SettingsError

# uvicorn's options for what aproc does itself, with the setting to use instead.
_OURS = {
    **dict.fromkeys(("host", "port", "uds", "fd", "backlog"), "bind"),
    **dict.fromkeys(("limit_max_requests", "limit_max_requests_jitter"), "max_jobs"),
    **dict.fromkeys(("timeout_graceful_shutdown", "timeout_lame_duck"), "grace"),
    "app": "run",
    "workers": "count",
    "loop": "loop",
    "reload": "watch",
}
_LOGGERS = ("uvicorn", "uvicorn.error", "uvicorn.access", "uvicorn.asgi")


def configure(plan: Plan, **defaults: Any) -> Config:
    options, known = plan.settings.uvicorn, inspect.getargs(Config.__init__.__code__).args[1:]
    for key in options:
        if key in _OURS:
            raise SettingsError(f"uvicorn's {key} has no effect here; use aproc's {_OURS[key]}")
        if key not in known:
            raise SettingsError(f"uvicorn has no option {key!r}{nearest(key, known)}")
    # uvicorn would choose among the parsers that happen to be installed.
    defaults |= {"http": "httptools", "timeout_keep_alive": limits.KEEP_ALIVE}
    defaults["h11_max_incomplete_event_size"] = LARGEST_HEAD
    options = {key: value for key, value in options.items() if (key, value) != ("http", "auto")}
    if plan.settings.access_log is not None:  # which takes the place of uvicorn's
        options["access_log"] = False
    # uvicorn's logging set-up closes every handler that exists. Under uvicorn none does yet, but
    # here a preloaded library may have made some.
    with nullcontext() if "log_config" in options else cpython.logging_limited_to(*_LOGGERS):
        config: Config = _as_setting(lambda: Config("", **defaults | options))
    if plan.definition.log.format == "json" and "log_config" not in options:
        formatter = make_formatter(plan, plan.fork)
        for name in ("uvicorn", "uvicorn.access"):
            for handler in logging.getLogger(name).handlers:
                handler.setFormatter(formatter)
    return config


def access_log(plan: Plan) -> AccessLog | None:
    if not (setting := plan.settings.access_log):
        return None
    is_json = plan.definition.log.format == "json"
    return AccessLog(setting, make_formatter(plan, plan.fork) if is_json else None)


def install(plan: Plan, config: Config, app: Callable[..., Any]) -> None:
    config.app, config.factory = app, False
    with ExitStack() as files:
        for key, text in (plan.definition.tls or {}).items():  # OpenSSL takes only a path
            file = files.enter_context(open(system.nameless_file(), "wb", 0))
            file.write(text.encode("latin-1"))
            file.seek(0)
            setattr(config, key, f"/dev/fd/{file.fileno()}")
        for key in ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs"):
            if (path := getattr(config, key)) and not os.access(path, os.R_OK):
                raise SettingsError(f"uvicorn's {key}: cannot read {path}")
        _as_setting(config.load)


def _as_setting(step: Callable[[], Any]) -> Any:
    try:
        return step()
    except Exception as error:
        raise SettingsError(f"uvicorn refused its options: {error!r}") from None
