"""The implementation of each command: `validate_<command>` and `run_<command>`, in a module of the command's name."""
