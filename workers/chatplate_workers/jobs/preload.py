"""What every job on the CPU imports. The process that they are forked from imports it once, and runs nothing."""

import gc

import transformers.modeling_utils
import transformers.tokenization_utils_tokenizers  # noqa: F401

import chatplate_workers.jobs.runner
import chatplate_workers.verify.examination  # noqa: F401

gc.freeze()  # or each job's collector would copy every page of them
