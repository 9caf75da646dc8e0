"""Small pieces of wording that logs, errors and tables share."""

import re

_ESCAPES = {code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160)) if code != 9}


def one_line(text: str) -> str:
    """Text that can neither start a new record nor drive a terminal."""
    return text if text.isprintable() else text.translate(_ESCAPES)


def seconds(amount: float) -> str:
    return f"{round(amount, 3):.3g}s" if amount < 100 else f"{amount:.0f}s"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def redact(message: str) -> str:
    """The text without the passwords of any URLs in it."""
    message = re.sub(r"(://[^\s:/@]{0,256}:)\S{1,1024}@", r"\1***@", message)
    message = re.sub(r"((?:redis|amqp|nats)[\w+]{0,16}://)[^\s:/@]{1,1024}@", r"\1***@", message)
    return re.sub(r"(password=)[^&\s]+", r"\1***", message)


def cut_off(done: str, losses: list[str]) -> str:
    return "\n  ".join([f"{done}, but work was cut off:", *losses])
