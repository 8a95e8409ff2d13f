"""The one error that users are meant to read."""


class FmflError(ValueError):
    """A problem that the user can put right. The message names the cause and the fix."""
