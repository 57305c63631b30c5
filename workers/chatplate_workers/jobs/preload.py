"""Imports what a job on the CPU needs, once, in the process that jobs are forked from. It runs no model."""

import gc

import transformers.models.llama.modeling_llama
import transformers.tokenization_utils_tokenizers  # noqa: F401
from sqlalchemy.orm import configure_mappers
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import chatplate_workers.jobs.runner
import chatplate_workers.verify.examination  # noqa: F401

configure_mappers()
get_checkpoint_conversion_mapping("llama")  # the first call compiles every architecture's patterns
gc.freeze()  # or each job's collector would copy every page of all this
