"""The entry point of `python -m lexkiln`, which is also how launchers start each rank."""

from lexkiln.cli.main import main

main()
