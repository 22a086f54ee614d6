"""Lets `python -m recurra.cli` run the `recurra` command."""

from recurra.cli.main import main

if __name__ == "__main__":
    main()
