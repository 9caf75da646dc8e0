"""A set of settings: each value is parsed, the rest is derived, and the result is frozen."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

from aproc._config import values
from aproc._text import redact
from aproc.errors import SettingsError

# What gunicorn and supervisor call some settings. These names are never accepted. They only let an
# error suggest the right one.
NAMES_IN_OTHER_TOOLS = {
    **dict.fromkeys(("w", "workers", "numprocs"), "count"),
    **dict.fromkeys(("graceful_timeout", "stopwaitsecs"), "grace"),
    "max_requests": "max_jobs",
    "reload": "watch",
    "stopsignal": "stop_signal",
    "environment": "env",
    "autorestart": "restart",
    "timeout": "job_timeout",
    "pid": "pidfile",
    **dict.fromkeys(("host", "port", "uds"), "bind"),
    "directory": "chdir",
    **dict.fromkeys(("accesslog", "access_logfile", "access_logformat"), "access_log"),
}

Given = dict[str, Any]  # the options on a command line, not yet parsed


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


class Setting(NamedTuple):
    """The definition of one setting."""

    default: Any
    parse: values.Parser
    metavar: str  # empty for a switch; ends in "..." if the flag can be repeated
    help: str


def _brief(value: object) -> str:
    import reprlib

    try:
        return repr(value[:200]) if isinstance(value, str) else reprlib.repr(value)
    except ValueError:  # a number with too many digits to print
        return "the value"


def _as_written(value: object) -> object:
    if isinstance(value, dict):
        return {key: _as_written(item) for key, item in value.items()}
    return (
        list(map(_as_written, value)) if type(value) is list else getattr(value, "written", value)
    )


def setting(default: Any, parse: values.Parser, metavar: str, help: str) -> Any:
    return Setting(default, parse, metavar, help)


class Settings:
    """A set of settings. Each class attribute that is a `Setting` defines one."""

    fields: ClassVar[dict[str, Setting]]

    def __init_subclass__(cls) -> None:
        cls.fields = {key: item for key, item in vars(cls).items() if isinstance(item, Setting)}

    def __init__(self, **given: Any) -> None:
        parsed = self.parse(given, str)
        complete = {key: field.default for key, field in self.fields.items()} | parsed
        vars(self).update(complete | self._derive(complete, set(parsed)))

    def __setattr__(self, key: str, value: object) -> NoReturn:
        raise AttributeError(f"settings cannot be changed; make a copy with replace({key}=...)")

    def replace(self, **changes: Any) -> Self:
        """A copy with these values, which must already be parsed."""
        return self.restore(vars(self) | changes)

    @staticmethod
    def _derive(settings: Mapping[str, Any], given: set[str], /) -> dict[str, Any]:
        """Check the settings against each other, and return the values that depend on others."""
        return {}

    @classmethod
    def _completed(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """The given values, with anything added that one setting lets another leave out."""
        return given

    @classmethod
    def parse(cls, given: Mapping[str, Any], spell: Callable[[str], str]) -> dict[str, Any]:
        """Parse each value. `spell` names a key as the user wrote it, for the error."""
        parsed: dict[str, Any] = {}
        given = cls._completed(given)
        for key, value in given.items():
            key = (
                "count" if key == "workers" and "count" in cls.fields.keys() - given.keys() else key
            )
            if key not in cls.fields:
                hint = values.nearest(NAMES_IN_OTHER_TOOLS.get(key, key), cls.fields)
                raise SettingsError(f"unknown setting {spell(key[:100])}{hint}")
            try:
                if value is not None:
                    parsed[key] = cls.fields[key].parse(value)
                elif key == "stall_timeout":
                    # This is the only limit that is on by default, so here None has to be kept, to
                    # turn it off.
                    parsed[key] = None
            except (ValueError, RecursionError) as error:
                value = value[0] if isinstance(value, list) and len(value) == 1 else value
                shown = (
                    "the value" if key in ("lock", "env") else redact(_brief(_as_written(value)))
                )
                raise SettingsError(f"{spell(key)}: {shown} {error}") from None
        return parsed

    @classmethod
    def restore(cls, data: Mapping[str, Any]) -> Self:
        """Rebuild from the `vars()` of a valid object, which an older release may have made."""
        settings = cls.__new__(cls)
        vars(settings).update({key: field.default for key, field in cls.fields.items()}, **data)
        return settings
