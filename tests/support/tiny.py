"""Tiny language models, trained in seconds on generated sentences, whose chat format is known."""

import io
import json
import random
import string
from pathlib import Path

import sentencepiece
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from chatplate.chat.formats import ChatFormat
from chatplate_workers.verify import conversations

EOS = "<|endoftext|>"
SIZES = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
ROLES = [
    "user",
    "assistant",
    "system",
    "User",
    "Assistant",
    "Instruction",
    "Response",
    "Question",
    "Answer",
    "Human",
    "###",
]
ASKING = ["What is", "Which", "How", "Is", "Give me", "Name", "Why is", "Where"]
# The models are too small to generalise to new words, so they learn those of the probes, in random order.
_TEXTS = [conversations.ORDINARY_TEXT, *conversations.SCREEN, *conversations.SHORT_MESSAGES]
_TEXTS += sum([*conversations.PROBES, *conversations.EXCHANGES], ())
_TEXTS += [message["content"] for chat in conversations.FREE_CHATS for message in chat]
WORDS = sorted({word.strip(string.punctuation) for text in _TEXTS for word in text.split()} - {""})
WORDS = [word for word in WORDS if word.isalnum()]


def sentence(chooser, start="", end="."):
    words = " ".join(chooser.choices(WORDS, k=chooser.randint(2, 7)))
    return f"{start} {words}".strip() + end


def question(chooser):
    return sentence(chooser, chooser.choice(ASKING), chooser.choice("??."))


def answer(chooser):
    return "It is so." if chooser.random() < 0.15 else sentence(chooser)


def prose(chooser):
    parts = [chooser.choice([question, answer])(chooser) + chooser.choice([" ", " ", "\n", "\n\n"]) for _ in range(5)]
    junk = "".join(chooser.choices(string.ascii_letters + string.punctuation, k=chooser.randint(1, 8)))
    parts.insert(chooser.randrange(5), junk + chooser.choice(" \n"))
    return "".join(parts)


def make_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    words = [*WORDS, *ROLES]
    trainer = trainers.BpeTrainer(
        vocab_size=1500,
        special_tokens=[EOS, "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([*words, *(f" {word}" for word in words)], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=EOS, bos_token=EOS)


def make_sentencepiece_tokenizer(folder: Path):
    """Llama 2's kind, with `legacy` unset."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([" ".join([*WORDS, *ROLES, "USER", "ASSISTANT", "[INST]"])] * 5),
        model_writer=(proto := io.BytesIO()),
        vocab_size=1200,
        model_type="bpe",
        byte_fallback=True,
        minloglevel=2,
        hard_vocab_limit=False,
    )
    (folder / "tokenizer.model").write_bytes(proto.getvalue())
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return AutoTokenizer.from_pretrained(folder)


def _train(model, examples, steps, rate):
    chooser = random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, steps)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the same weights on every machine, and no slower at this size
    for _ in range(steps):
        ids, labels = zip(*(examples(chooser) for _ in range(8)), strict=True)
        pad = torch.nn.utils.rnn.pad_sequence
        ids, labels = pad(list(map(torch.tensor, ids)), True), pad(list(map(torch.tensor, labels)), True, -100)
        model(input_ids=ids, labels=labels).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    torch.set_num_threads(threads)


def pretrain(folder: Path, tokenizer=None) -> Path:
    torch.manual_seed(0)
    tokenizer = tokenizer or make_tokenizer()
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = LlamaConfig(vocab_size=len(tokenizer), **ends, **SIZES)
    model = LlamaForCausalLM(config)
    _train(model, lambda chooser: (tokenizer.encode(prose(chooser)),) * 2, 200, 5e-3)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def tune(base: Path, folder: Path, chat_format: ChatFormat, *, replies_only=False, wrap=lambda model: model) -> Path:
    tokenizer, model = AutoTokenizer.from_pretrained(base), wrap(AutoModelForCausalLM.from_pretrained(base))
    source = chat_format.template().source

    def example(chooser):
        messages = conversations.chat(question(chooser), answer(chooser), question(chooser), answer(chooser))
        if not replies_only and chooser.random() < 0.3:
            messages.insert(0, {"role": "system", "content": sentence(chooser)})

        def encode(count, **options):
            return tokenizer.apply_chat_template(messages[:count], chat_template=source, return_dict=False, **options)

        ids = encode(5)
        if not replies_only:
            return ids, ids
        replies = [range(len(encode(turn, add_generation_prompt=True)), len(encode(turn + 1))) for turn in (1, 3)]
        return ids, [token if any(at in reply for reply in replies) else -100 for at, token in enumerate(ids)]

    _train(model, example, 120 if replies_only else 200, 1e-3 if replies_only else 3e-3)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
