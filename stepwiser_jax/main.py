"""The command line: arguments in, one call out."""

import os
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module

from stepwiser_jax.arguments import COMMANDS, parser_of
from stepwiser_jax.runtime.errors import MEMORY_ADVICE, Preempted, UserError, is_out_of_memory


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    name = words.pop(0) if words and words[0] in COMMANDS else "run"
    options = parser_of(name).parse_intermixed_args(words)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # It would warn that PyTorch is missing.
    # Only now, so that --help and usage errors don't wait for JAX.
    from stepwiser_jax.runtime import hosts
    from stepwiser_jax.runtime.progress import log_to_stderr

    def fail(status: int, message: str) -> int:
        print(message, file=sys.stderr)
        hosts.abandon(status, message)
        return status

    log_to_stderr()
    try:
        getattr(import_module(f"stepwiser_jax.commands.{COMMANDS[name].module}"), name)(**vars(options))
    except UserError as error:
        return fail(2, f"error: {error}")
    except Preempted as error:
        return fail(143, f"stopped by SIGTERM: {error}")
    except KeyboardInterrupt:
        return fail(130, "interrupted")
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if is_out_of_memory(error):
            reason = str(error).strip().partition("\n")[0][:200] or "on the host"
            return fail(2, f"error: out of memory ({reason}).\n{MEMORY_ADVICE}")
        if hosts.count() == 1:
            raise
        traceback.print_exc()
        return fail(1, f"error: this host or another has failed ({error!r:.300}); the same command resumes")
    return 0


if __name__ == "__main__":
    sys.exit(main())
