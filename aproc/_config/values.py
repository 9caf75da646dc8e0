"""Parsers for the values of settings.

Each takes the value as a flag, a TOML file or a Python caller would give it, and returns plain
JSON data or raises ValueError with the reason. Parsing a result again changes nothing.
"""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from aproc.errors import SettingsError

Parser = Callable[[Any], Any]

MAX_WORKERS = 1024
_SECONDS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_WORDS = {"second": 1, "sec": 1, "minute": 60, "min": 60, "hour": 3600, "day": 86400}
_SECONDS |= {word + ending: size for word, size in _WORDS.items() for ending in ("", "s")}
_NUMBER = r"(\d{1,18}(?:\.\d{0,18})?|\.\d{1,18})\s*([a-z]*)\s*"


def _number(value: object) -> float | None:
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def duration(value: Any) -> float:
    seconds = value.total_seconds() if hasattr(value, "total_seconds") else _number(value)
    if isinstance(value, str) and len(value) < 100:
        rest, seconds = value.strip().lower(), None
        while (part := re.match(_NUMBER, rest)) and part[2] in _SECONDS:
            if not part[2] and (seconds is not None or part.end() < len(rest)):
                break  # "1h30" could mean minutes or seconds
            seconds = (seconds or 0) + float(part[1]) * _SECONDS[part[2]]
            rest = rest[part.end() :]
        if rest:
            seconds = None
    if seconds is None or not 0 <= seconds < 1e10:
        raise ValueError("is not a duration; write it like 5, 0.5, 500ms, 30s, 10m or 2h")
    return float(seconds)


def positive_duration(value: Any) -> float:
    if seconds := duration(value):
        return seconds
    raise ValueError("must be more than zero")


def timeout(value: Any) -> float:
    """The `timeout` of a call in Python."""
    try:
        return value if type(value) in (int, float) and 0 <= value < 1e10 else duration(value)
    except ValueError as error:
        raise SettingsError(f"timeout: {value!r} {error}") from None


def size(value: Any) -> int:
    amount = _number(value)
    found = isinstance(value, str) and re.fullmatch(_NUMBER, value.strip().lower())
    if found and (unit := re.fullmatch(r"(?:([kmgt])i?)?b?", found[2])):
        amount = float(found[1]) * 1024 ** " kmgt".index(unit[1] or " ")
    if amount is None or not amount < 2**63:
        raise ValueError("is not a size; write it like 512M, 512MB or 1.5GiB")
    if amount < 2**20:
        raise ValueError("is less than 1M; write the unit, like 512M")
    return int(amount)


def integer(low: int, high: int = 2**53) -> Parser:
    def parse(value: Any) -> int:
        if isinstance(value, str) and re.fullmatch(r"\s*[-+]?\d{1,18}\s*", value):
            value = int(value)
        if not isinstance(value, int) or isinstance(value, bool):
            raise ValueError("is not a whole number")
        if value < low:
            raise ValueError(f"must be at least {low}")
        if value > high:
            raise ValueError(f"must be at most {high}")
        return value

    return parse


count = integer(1, MAX_WORKERS)
count_or_none = integer(0, MAX_WORKERS)


def recount(value: Any) -> tuple[int, bool]:
    """A count, or +N or -N; and whether it is one of those."""
    word = str(value).strip()
    if isinstance(value, str) and word[:1] in ("+", "-"):
        return int(count_or_none(word[1:])) * (-1 if word[0] == "-" else 1), True
    return count_or_none(value), False


def stepped(count: int, change: int) -> int:
    return min(max(count + change, 0), MAX_WORKERS)


def signal_name(value: Any) -> str:
    import signal

    word = str(value).strip().upper().removeprefix("SIG")
    for each in signal.Signals:
        if word in (each.name[3:], str(each.value)) and each.name not in ("SIGSTOP", "SIGKILL"):
            return each.name[3:]
    raise ValueError("must be a signal that a program can catch, like TERM, INT or QUIT")


def boolean(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("must be true or false")
    return word in ("true", "yes", "on", "1")


def choice(*words: str) -> Parser:
    def parse(value: Any) -> str:
        if (word := str(value).strip().lower()) not in words:
            raise ValueError(f"must be one of {', '.join(words)}")
        return word

    return parse


def optional(parse: Parser) -> Parser:
    """TOML has no null, so the word "none" turns a setting off."""
    return lambda value: None if str(value).strip().lower() == "none" else parse(value)


def text(value: Any) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError("must be text that is not empty")
    return value


def name(value: Any) -> str:
    if not text(value).isprintable() or len(value) > 100:
        raise ValueError("must be at most 100 printable characters")
    return str(value).strip()


class Target(NamedTuple):
    """The parts of `module:attribute`, or of `module:factory(arguments)`."""

    source: str
    attribute: str
    call: str  # with its brackets, or empty

    @classmethod
    def of(cls, given: str) -> "Target":
        found = re.fullmatch(r"(?s)(.*?):([\w.]+)\s*(\(.*\))", given)
        source, attribute, call = found.groups() if found else (*given.rpartition(":")[::2], "")
        return cls(source, attribute, call)

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        import ast

        try:
            call: Any = ast.parse(f"f{self.call}", mode="eval").body
            if call.func.id == "f" and all(each.arg for each in call.keywords):
                keywords = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
                return list(map(ast.literal_eval, call.args)), keywords
        except (SyntaxError, ValueError, TypeError, AttributeError, MemoryError, OverflowError):
            pass
        raise ValueError("can pass its factory only literals, like create_app('prod', debug=True)")


def target(value: Any) -> str:
    module, attribute, call = parts = Target.of(text(value).strip())
    if not module or not all(part.isidentifier() for part in attribute.split(".")):
        guess = re.fullmatch(r"([\w.]+)\.(?!py$)(\w+)", attribute)
        like = f"{guess[1]}:{guess[2]}" if guess else "app:worker or app.py:worker"
        raise ValueError(f"must be module:function with a colon, like {like}")
    if call:
        parts.arguments()
    return f"{module}:{attribute}{call}"


def several(parse: Parser, separator: str = ",") -> Parser:
    """A list, or one text that the pattern `separator` divides."""

    def parse_all(value: Any) -> list[Any]:
        given = value if isinstance(value, list | tuple) else [value]
        parts = [p for v in given for p in (re.split(separator, v) if isinstance(v, str) else [v])]
        return list(dict.fromkeys(map(parse, parts)))

    return parse_all


def command(value: Any) -> list[str]:
    """A string that uses the shell is run by it. A list never is."""
    import shlex

    if isinstance(value, str):
        value = value.replace("\xa0", " ").strip()  # a no-break space, as copied from a page
    try:
        words = shlex.split(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError("has a quote that is not closed") from None
    if isinstance(value, str):
        parts = re.findall(r"""(?s)\\.|'[^']*'|("(?:[^"\\]|\\.)*")|([^\\'"]+)""", text(value))
        quoted, bare = ("".join(each) for each in zip(("", ""), *parts, strict=True))
        if re.search(r"[&|;<>\n]", bare) or re.match(r"\w+=", value):
            return ["/bin/sh", "-c", value]
        # One program, which can take the shell's place.
        has_a_set = re.search(r"\[(?!::)[^\s[]+\]", bare) and "(" not in bare  # `[::]` is a host
        if has_a_set or re.search("[$`]", quoted + bare) or re.search(r"[*?]|(^|\s)[~#]", bare):
            return ["/bin/sh", "-c", value if words[0] == "exec" else f"exec {value}"]
    if not isinstance(words, list | tuple) or not words or not words[0]:
        raise ValueError("must be a program and its arguments")
    return [word if isinstance(word, str) and not word.strip() else text(word) for word in words]


def check(value: Any) -> str | list[str]:
    """One word that could be a path or a URL stays text. Anything else is a command."""
    word = value.strip() if isinstance(value, str) else ""
    is_path = word.startswith(("/", "http://", "https://")) and len(word.split()) == 1
    return text(word) if is_path else command(value)


def address(value: Any) -> str:
    """One of HOST:PORT, unix:PATH, systemd and systemd:NAME."""
    given = str(value).strip() if _number(value) is not None else text(value).strip()
    if given == "systemd" or given.startswith("systemd:"):
        return given
    given = re.sub(r"^unix://(?=/)", "unix:", re.sub(r"(?<=\d)/tcp$", "", given))
    if re.fullmatch(r":\d+", given):
        raise ValueError(f"is ambiguous; write {given[1:]} for loopback, or 0.0.0.0{given} for all")
    if "://" not in given and (given.startswith("unix:") or "/" in given):
        return "unix:" + text(given.removeprefix("unix:"))
    found = re.fullmatch(r"(?:(\[[0-9a-fA-F:.]+(?:%\w+)?\]|[\w.-]*):)?(\d{1,5})", given, re.ASCII)
    if not found or int(found[2]) > 65535:
        raise ValueError("is not an address; write 8000, 0.0.0.0:8000, [::1]:8000 or unix:PATH")
    return f"{found[1] or '127.0.0.1'}:{int(found[2])}"


# A path may hold a comma, so only one that comes before another address divides them.
addresses = several(address, r",(?=\s*(?:unix:|systemd|\.?/|[^,/]{0,300}\d\s*(?:,|$)))")


def anchor(address: str, directory: str) -> str:
    """The address with a Unix path made absolute."""
    if not address.startswith("unix:"):
        return address
    return "unix:" + os.path.normpath(os.path.join(directory, os.path.expanduser(address[5:])))


def pairs(value: Any) -> dict[str, Any]:
    """A table, or KEY=VALUE words from flags."""
    if isinstance(value, Mapping):
        return {str(key): item for key, item in value.items()}
    words = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(word, str) and word.find("=") > 0 for word in words):
        raise ValueError("must be KEY=VALUE")
    return dict(word.split("=", 1) for word in words)


def environment(value: Any) -> dict[str, str]:
    if isinstance(value, str) and re.search(r",\s*[A-Z_][A-Z\d_]*=", value):
        raise ValueError('is ambiguous; write a table, like { A = "1", B = "2" }')
    result = {}
    for key, item in pairs(value).items():
        if (
            not isinstance(item, str | int | float)
            or "=" in key
            or "\0" in f"{key}{item}"
            or not key
        ):
            raise ValueError(f"must give {key!r} a text or a number")
        result[key] = str(item).lower() if isinstance(item, bool) else str(item)
    return result


def keywords(value: Any) -> dict[str, Any]:
    """Keyword arguments for a library. From a flag, a value is JSON if it reads as JSON."""
    import json

    def read(item: Any) -> Any:
        try:
            return json.loads(item.lower() if item in ("True", "False") else item)
        except ValueError:
            return item

    given = pairs(value)
    if not isinstance(value, Mapping):
        given = {key: read(item) for key, item in given.items()}
    try:
        return {key.replace("-", "_"): json.loads(json.dumps(item)) for key, item in given.items()}
    except TypeError:
        raise ValueError("may hold only text, numbers, booleans, lists and tables") from None


def table(fields: dict[str, Parser], defaults: dict[str, Any]) -> Parser:
    """A table with fixed keys, written a=1,b=2 in a flag."""

    def parse(value: Any) -> dict[str, Any]:
        given = pairs(value.split(",") if isinstance(value, str) else value)
        result = dict(defaults)
        for key, item in given.items():
            field = key.strip().replace("-", "_")
            if field not in fields:
                raise ValueError(f"has the unknown key {key!r}{nearest(field, fields)}")
            try:
                result[field] = fields[field](item)
            except ValueError as error:
                raise ValueError(f"has a {field} that {error}") from None
        if missing := [field for field in fields if field not in result]:
            raise ValueError(f"needs {' and '.join(missing)}")
        return result

    return parse


def nearest(word: str, known: Any) -> str:
    from difflib import get_close_matches

    close = get_close_matches(word[:100].lower(), list(known), n=1, cutoff=0.65)
    return f"; did you mean {close[0]!r}?" if close else f"; known: {', '.join(known)}"


def redis_url(value: Any) -> str:
    if not re.match(r"(rediss?(\+sentinel|\+cluster)?|unix)://", text(value).strip()):
        raise ValueError(
            "must be a redis://, rediss://, unix://, redis+sentinel:// or redis+cluster:// URL"
        )
    return str(value).strip()
