"""The command line. `docs/cli.md` describes it."""

from intent.cli.app import main

__all__ = ["main"]
