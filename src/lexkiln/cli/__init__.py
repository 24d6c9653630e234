"""The command-line interface, a thin layer over `lexkiln.api`."""
