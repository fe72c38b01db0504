"""Runs a timing script, and then stays until its input closes.

A process that exits frees its share of the device, which would disturb whichever is being timed next.
"""

import fcntl
import runpy
import sys

if __name__ == "__main__":
    sys.argv.pop(0)
    names = runpy.run_path(sys.argv[0], run_name="__main__")
    sys.stdout.flush()
    fcntl.flock(names["LOCK"], fcntl.LOCK_UN)
    sys.stdin.read()
