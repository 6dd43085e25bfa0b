"""Lets ``python -m kbgate`` stand in for the ``kbgate`` command."""

from kbgate.cli.app import main

if __name__ == "__main__":
    main()
