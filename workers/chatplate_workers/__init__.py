"""The part of Chatplate that runs models and writes to the Hub."""

import os

# torch's CPU threads spin while they wait for one another. On a busy machine that makes it several times slower.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
