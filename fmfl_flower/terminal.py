"""Showing text that users, silos and data files wrote, without letting it steer the terminal."""


def printable(text: str) -> str:
    """Return the text as one line, with control and invisible characters spelt out as escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def printable_lines(text: str) -> str:
    """Return `printable` text that keeps its line breaks, for a message of several lines."""
    return "\n".join(map(printable, text.split("\n")))
