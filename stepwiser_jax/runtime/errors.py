"""The errors that end a run with a message and no traceback."""


class UserError(Exception):
    """Bad input or settings. The command line prints the message and exits with status 2."""


class Preempted(Exception):
    """The run was asked to stop, and has saved its work. The command line exits with status 143."""
