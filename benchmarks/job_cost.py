"""What one verification costs: bytes downloaded, forward passes, tokens, CPU time and memory.

OMP_NUM_THREADS=1 HF_HUB_CACHE=$(mktemp -d) python -m benchmarks.job_cost MODEL

It does what a job does: a new process downloads the checkpoint and its parent, infers a template and runs the tool
trial. The counts do not depend on the device, so they can size one that is not here. Bytes are those in the cache, so
start with an empty one. A second run with the same cache shows the CPU time without the downloads.
"""

import resource
import sys
import time
from collections import Counter, defaultdict
from itertools import pairwise
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from transformers import PreTrainedModel

from chatplate.hub.checkpoint import open_on_hub
from chatplate_workers.verify import pipeline
from chatplate_workers.verify.metadata import Options


def meter_passes() -> dict[str, Counter]:
    """By repository. Tokens include padding, which costs as much."""
    meters: dict[str, Counter] = defaultdict(Counter)

    def meter(module):
        if isinstance(module, PreTrainedModel) and module.base_model is module:
            return meters[Path(module.name_or_path).parents[1].name]
        return None

    def before(module, _inputs):
        if (counts := meter(module)) is not None:
            counts["seconds"] -= time.process_time()

    def after(module, _inputs, output):
        if (counts := meter(module)) is not None:
            counts.update(seconds=time.process_time(), passes=1, tokens=output[0].shape[:2].numel())

    register_module_forward_pre_hook(before)
    register_module_forward_hook(after)
    return meters


def main(model: str) -> None:
    meters, steps = meter_passes(), [("Starting", 0.0)]

    def begin(step, _fraction):
        steps.append((step, time.process_time() - sum(counts["seconds"] for counts in meters.values())))

    report = pipeline.infer(open_on_hub(model), Options(progress=begin), ignore_template=True)
    begin("", 1)
    usage = resource.getrusage(resource.RUSAGE_SELF)
    print(f"{model}: {report.verdict} on {report.device}")
    print(f"  {time.process_time():.0f} s of CPU in all, {usage.ru_maxrss / 2**20:.1f} GiB at the peak")
    for folder in sorted(Path(HF_HUB_CACHE).glob("models--*")):
        sizes, counts = [path.stat().st_size for path in folder.glob("blobs/*")], meters[folder.name]
        print(
            f"  {folder.name.removeprefix('models--')}: {sum(sizes) / 1e6:,.0f} MB in {len(sizes)} files, "
            f"{counts['tokens']:,} tokens in {counts['passes']:,} passes, which took {counts['seconds']:.1f} s of CPU"
        )
    for (step, start), (_, end) in pairwise(steps):
        print(f"  {step}: {end - start:.1f} s of CPU outside the passes")


if __name__ == "__main__":
    main(sys.argv[1])
