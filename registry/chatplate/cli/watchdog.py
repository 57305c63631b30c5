"""Kills the supervisor's children when the supervisor has been killed, so that none keeps the port.

It reads a process id a line. Its input ends when the supervisor does, however that happens.
"""

import sys
from contextlib import suppress

import psutil


def main() -> None:
    processes = []
    for line in sys.stdin:
        with suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(int(line)))  # which also tells it from a later one with its id
    for process in processes:  # each is suspended first, so that it starts no child that we would miss
        with suppress(psutil.NoSuchProcess):
            process.suspend()
            processes.extend(process.children())
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


if __name__ == "__main__":
    main()
