"""`python -m labeldp_jax` is the `labeldp` command."""

import sys

from labeldp_jax.cli import command

if __name__ == "__main__":
    sys.exit(command())
