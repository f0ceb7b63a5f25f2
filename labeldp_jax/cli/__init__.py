"""The `labeldp` command. It imports the library only after parsing its arguments."""

from labeldp_jax.cli.parser import command, main

__all__ = ["command", "main"]
