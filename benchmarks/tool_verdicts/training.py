"""LoRA fine-tunes of a chat model that knows no tools, each taught one way of writing them."""

import random
import re

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import CACHE, SMOL_CHAT
from tests.support.tool_formats import ToolFormat, tool_chat

STEPS = 40
FOLDER = CACHE / "tool-verdicts"
TUNING = [
    ToolFormat("hermes", "tagged", "tagged", says_how=True),
    ToolFormat("named", "array", "role"),
    ToolFormat("python", "lines", "observation"),
    ToolFormat("bare", "array", "role", says_how=True),
]
HELD_OUT = [ToolFormat("tags", "lines", "tagged"), ToolFormat("function", "tagged", "role")]


def tuned(tool_format):
    """The adapter's folder. It is trained with completion-only loss, once."""
    if (folder := FOLDER / tool_format.name).exists():
        return folder
    torch.manual_seed(0)
    tokenizer, chooser = AutoTokenizer.from_pretrained(SMOL_CHAT), random.Random(tool_format.name)
    network = AutoModelForCausalLM.from_pretrained(SMOL_CHAT, dtype=torch.float32)
    network = get_peft_model(network, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([one for one in network.parameters() if one.requires_grad], lr=1.2e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.2, STEPS)
    for _ in range(STEPS):
        messages, tools = tool_chat(chooser)
        text = tokenizer.apply_chat_template(messages, tools=tools, chat_template=tool_format.source, tokenize=False)
        replies = [found.span(1) for found in re.finditer(r"assistant\n(.*?<\|im_end\|>)", text, re.DOTALL)]
        encoded = tokenizer(text, return_offsets_mapping=True, return_tensors="pt")
        starts = encoded["offset_mapping"][0, :, 0].tolist()
        kept = torch.tensor([at for at, start in enumerate(starts) if any(a <= start < b for a, b in replies)])
        logits = network(input_ids=encoded["input_ids"], logits_to_keep=kept - 1).logits[0]
        torch.nn.functional.cross_entropy(logits, encoded["input_ids"][0, kept]).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    network.save_pretrained(folder)
    return folder
