"""The command-line grammar."""

import subprocess
import sys


def test_parse_command_arguments_needs_no_earlier_import_of_api():
    program = """
from lexkiln.commands.parser import parse_command_arguments
print(parse_command_arguments("tokenizer", ["corpus", "--out", "output"])["out"])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "output\n"
