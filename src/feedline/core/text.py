"""Text for errors and the log, which name files, keys and peers. A terminal must not obey those."""

import logging


def printable(text: str) -> str:
    if text.replace("\n", "").isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def make_printable(record: logging.LogRecord) -> bool:
    """A filter for the log. Later lines are indented, so that none can pass for another record."""
    message = record.getMessage()
    if (shown := printable(message).replace("\n", "\n  ")) != message:
        record.msg, record.args = shown, ()
    return True


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"
