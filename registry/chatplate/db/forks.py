"""Keeps SQLite connections out of forked processes, which would inherit their locks and never let go of them."""

import os
import threading

no_fork = threading.Lock()  # in a process whose threads may fork, hold this for as long as a connection is open
os.register_at_fork(before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=no_fork.release)
