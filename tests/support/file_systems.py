"""Makes a directory behave like a file system without `flock`, for Python and for native libraries alike."""

import shutil
import subprocess

import pytest

_FLOCK_SOURCE = r"""
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

int flock(int descriptor, int operation) {
    char link[64], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    if (readlink(link, path, sizeof path - 1) > 0 && !strncmp(path, DIRECTORY, strlen(DIRECTORY))) {
        errno = ERROR_NUMBER;
        return -1;
    }
    return syscall(SYS_flock, descriptor, operation);
}
"""


def build_no_flock_environment(directory, error_number):
    """Return the environment variables with which `flock` fails with `error_number` on any file below `directory`."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    library_path = directory / "no_flock.so"
    definitions = [f'-DDIRECTORY="{directory}/"', f"-DERROR_NUMBER={error_number}"]
    command = ["cc", "-shared", "-fPIC", *definitions, "-o", library_path, "-x", "c", "-"]
    subprocess.run(command, input=_FLOCK_SOURCE, text=True, check=True)
    return {"LD_PRELOAD": str(library_path)}
