"""The errors that end a run with a message and no traceback."""


class UserError(Exception):
    """Bad input or settings. The command line prints the message and exits with status 2."""


class Preempted(Exception):
    """The run was asked to stop, and has saved its work. The command line exits with status 143."""


MEMORY_ADVICE = (
    "Lower sampler.cache_tokens, sampler.rows or a trainer's micro_batch; use remat or lora; or add devices.\n"
    "`stepwiser plan` shows what holds the memory. Finished work is kept."
)


def is_out_of_memory(error: Exception) -> bool:
    """XLA has one class for all its failures, and tells them apart in the text."""
    return isinstance(error, MemoryError) or any(
        sign in str(error) for sign in ("RESOURCE_EXHAUSTED", "Out of memory")
    )
