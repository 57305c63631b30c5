"""Benchmarks. `python -m benchmarks` times the main tasks beside their peers, for docs/performance.md."""

import os
from pathlib import Path

from platformdirs import user_cache_path

CACHE = user_cache_path("chatplate-benchmarks")
DATA = Path(os.environ.get("CHATPLATE_TEST_DATA", "../shared/data"))
SMOL, SMOL_CHAT, GPT2 = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct", "distilgpt2"
