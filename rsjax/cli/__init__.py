"""Commands and configuration files. Modules import JAX only inside a command, so that help is instant."""

from rsjax.cli.group import main

__all__ = ["main"]
