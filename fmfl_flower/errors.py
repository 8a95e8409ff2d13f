"""The one error that users are meant to read."""


class FmflError(ValueError):
    """A problem that the user can put right. The message names the cause and the fix."""


def gist(error: BaseException) -> str:
    """Return an error's first line without its full stop, to quote inside a message."""
    return str(error).strip().partition("\n")[0].rstrip(".")
