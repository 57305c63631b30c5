"""Loading a checkpoint, and running it."""

import os
import sys

from transformers.utils import is_kernels_available

# transformers and bitsandbytes download and run compiled code through the package `kernels`. The setting covers only
# some of their paths. Each of the rest has another way when the package cannot be imported.
os.environ["USE_HUB_KERNELS"] = "NO"
sys.modules["kernels"] = None  # type: ignore[assignment]
is_kernels_available.cache_clear()
