"""The error that is the user's to fix."""


class UserError(Exception):
    """Bad input or settings. The command line prints the message and exits with status 2."""
