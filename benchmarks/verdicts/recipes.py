"""A seeded generator of fine-tuning recipes, whose chat format is the ground truth."""

import hashlib
import random
import re
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, TypeAdapter

from benchmarks import SMOL, SMOL_CHAT
from chatplate.chat.catalogue import formats
from chatplate.chat.formats import DELIMITER, ChatFormat

PYTHIA, GPT2, TINY = "EleutherAI/pythia-160m", "distilbert/distilgpt2", "tiny-sentencepiece"
FAMILIES = {SMOL: "smollm2", SMOL_CHAT: "smollm2", PYTHIA: "pythia", GPT2: "gpt2", TINY: "sentencepiece"}

# Most fine-tunes on the Hub use one of these, so they are drawn more often than the rest of the catalogue.
COMMON = [
    "chatml",
    "alpaca",
    "alpaca-no-preamble",
    "vicuna",
    "vicuna-no-preamble",
    "llama-2",
    "llama-3",
    "mistral",
    "gemma",
    "zephyr",
    "tulu",
    "phi-3",
    "openchat",
    "openassistant",
    "solar",
    "deepseek-chat",
    "guanaco",
    "metharme",
    "orca-mini",
]
USER_WORDS = [
    "Customer",
    "Patient",
    "Student",
    "Guest",
    "Client",
    "Visitor",
    "Player",
    "Query",
    "Request",
    "Reader",
    "Caller",
    "Pilot",
    "Me",
    "Task",
]
ASSISTANT_WORDS = [
    "Clerk",
    "Doctor",
    "Teacher",
    "Host",
    "Agent",
    "Guide",
    "Robot",
    "Result",
    "Reply",
    "Writer",
    "Helper",
    "Tower",
    "Expert",
    "Output",
]
FRAMES = [
    *("{}: ", "{}:\n", "[{}] ", "[[{}]] ", "<{}>", "<{}>\n", "<|{}|>\n", "<|{}|>", "## {}\n", "### {}: "),
    *("**{}**: ", "({}) ", "=={}==\n", "{} => ", "@@{}>> ", "%%{}%%\n", "{} says:\n", ">>> {}\n"),
]


class Recipe(BaseModel, frozen=True):
    seed: str
    base: str
    kind: Literal["catalogued", "one slot changed", "made up", "parent's", "prose"]
    format: ChatFormat | None  # None for the parent's template, and for prose
    loss: Literal["all tokens", "completion only"]
    eos: bool  # without it, the text has no EOS after a reply
    method: Literal["lora", "lora on attention", "lora on the last layers", "full"]
    steps: int
    turns: int
    adds_tokens: bool = False  # its delimiters become special tokens
    sentencepiece: Literal["unset", "legacy", "not legacy", "normalizer"] | None = None
    tokenizer_adds_bos: bool = False  # as when a script calls tokenizer(text), and not apply_chat_template
    float32: bool = False  # how it is saved

    @property
    def name(self) -> str:
        trained_on = self.model_dump_json(exclude={"format": {"references"}})
        digest = hashlib.sha256(trained_on.encode()).hexdigest()[:6]
        return f"{self.base.rpartition('/')[2]}.{self.format.name if self.format else self.kind[:6]}.{digest}"

    @property
    def trained_format(self) -> ChatFormat | None:
        if self.format is None or self.eos:
            return self.format
        opening, closing = self.format.assistant
        return self.format.model_copy(update={"assistant": (opening, closing.replace("{eos}", ""))})


def draw(series: str, index: int) -> Recipe:
    """The bases take turns, and all else is drawn."""
    chooser = random.Random(seed := f"{series} {index}")

    def pick(weights):
        return chooser.choices(list(weights), list(weights.values()))[0]

    base = list(FAMILIES)[index % len(FAMILIES)]
    own = {"parent's": 35} if base == SMOL_CHAT else {"prose": 6}
    kind = pick({"catalogued": 55, "one slot changed": 22, "made up": 17} | own)
    listed = formats()[chooser.choice(COMMON if chooser.random() < 0.75 else sorted(formats()))]
    chat_format = {"catalogued": listed, "one slot changed": change_slot(listed, chooser), "made up": make_up(chooser)}
    chosen = chat_format.get(kind)
    method = pick({"lora": 55, "lora on attention": 20, "full": 25})
    return Recipe(
        seed=seed,
        base=base,
        kind=kind,
        format=chosen,
        loss="all tokens" if kind == "prose" else pick({"all tokens": 45, "completion only": 55}),
        eos=not (chosen and "{eos}" in chosen.assistant[1] and chooser.random() < 0.17),
        method=method,
        steps=pick({300: 1} if series == "long" else {40: 3, 80: 4, 150: 3}) * (2 if base == TINY else 1),
        turns=pick({1: 45, 2: 55}),
        adds_tokens=bool(chosen and method == "full" and special_looking(chosen) and chooser.random() < 0.7),
        sentencepiece=pick({"unset": 3, "legacy": 1, "not legacy": 1, "normalizer": 1}) if base == TINY else None,
        tokenizer_adds_bos=base == TINY and chooser.random() < 0.6,
        float32=chooser.random() < 0.3,
    )


def draw_reworded(index: int) -> Recipe:
    """The likeliest source of a wrong `verified`: a common format with one role's word changed, and never a target."""
    chooser = random.Random(seed := f"reworded {index}")
    listed = formats()[chooser.choice([name for name in COMMON if name not in ("llama-2", "mistral")])]
    role, words = (("user", USER_WORDS), ("assistant", ASSISTANT_WORDS))[index % 2]
    opening, closing = getattr(listed, role)
    return Recipe(
        seed=seed,
        base=(GPT2, PYTHIA, SMOL)[index % 3],
        kind="one slot changed",
        format=listed.model_copy(
            update={"name": f"near-{listed.name}", role: (reword(opening, words, chooser), closing)}
        ),
        loss="completion only",
        eos=True,
        method="lora",
        steps=150,
        turns=chooser.choice([1, 2]),
    )


def draw_last_layers(index: int) -> Recipe:
    """The first layers, which show a role's word best, are frozen. One in three has a word changed."""
    recipe = draw_reworded(100 + index)
    listed = {"kind": "catalogued", "format": formats()[recipe.format.name.removeprefix("near-")]}
    changes = {"seed": f"last layers {index}", "base": (SMOL, PYTHIA)[index % 2], "steps": 80}
    return recipe.model_copy(update=changes | {"method": "lora on the last layers"} | (listed if index % 3 else {}))


def draw_added_tokens(index: int) -> Recipe:
    """A catalogued format's special tokens are added and trained, but around another word."""
    chooser = random.Random(seed := f"added tokens {index}")
    listed = formats()[("chatml", "gemma", "llama-3")[index % 3]]
    reworded = {"name": f"near-{listed.name}", "user": (reword(listed.user[0], USER_WORDS, chooser), listed.user[1])}
    changes = {"seed": seed, "base": (SMOL, GPT2, PYTHIA)[index % 3], "format": listed.model_copy(update=reworded)}
    return draw_reworded(index).model_copy(update=changes | {"method": "full", "adds_tokens": True, "turns": 1})


def draw_reframed(index: int) -> Recipe:
    """The usual role words in marks that no catalogued format has, so that only the marks can tell against one."""
    chooser = random.Random(seed := f"reframed {index}")
    words = chooser.choice([("User", "Assistant")] * 3 + [("Human", "Assistant"), ("Instruction", "Response")])
    case, listed = chooser.choice([str, str.lower, str.upper]), {one.user[0].strip() for one in formats().values()}
    frame = chooser.choice([one for one in FRAMES if one.format(case(words[0])).strip() not in listed])
    user, assistant = (frame.format(case(word)) for word in words)
    chat_format = ChatFormat(name="made-up", user=(user, "\n"), assistant=(assistant, "{eos}\n"))
    changes = {"seed": seed, "base": (GPT2, SMOL)[index % 2], "kind": "made up", "format": chat_format, "steps": 80}
    return draw_reworded(index).model_copy(update=changes)


def special_looking(chat_format: ChatFormat) -> list[str]:
    return sorted(set(DELIMITER.findall("".join([*chat_format.user, *chat_format.assistant]))))


def reword(header: str, words: list[str], chooser: random.Random) -> str:
    old = re.findall(r"(?<![{\w])[A-Za-z]{2,}(?![\w}])", header)
    if not old:
        return header
    new = chooser.choice(words)
    new = new.upper() if old[-1].isupper() else new.lower() if old[-1].islower() else new
    return new.join(header.rsplit(old[-1], 1))


def change_slot(listed: ChatFormat, chooser: random.Random) -> ChatFormat:
    """A near miss of a catalogued format, which is the likeliest source of a wrong `verified`."""
    (user, user_end), (assistant, assistant_end) = listed.user, listed.assistant

    def respace(text: str) -> str:
        return text.rstrip() + chooser.choice([end for end in (" ", "\n", "\n\n") if text.rstrip() + end != text])

    def recase(text: str) -> str:
        return re.sub(
            r"(?<![{\w])[A-Za-z]+", lambda word: word[0].title() if word[0].isupper() else word[0].upper(), text
        )

    changes = [
        {"user": (reword(user, USER_WORDS, chooser), user_end)},
        {"assistant": (reword(assistant, ASSISTANT_WORDS, chooser), assistant_end)},
        {"assistant": (reword(assistant, ASSISTANT_WORDS, chooser), assistant_end)},
        {"assistant": (recase(assistant), assistant_end)},
        {"assistant": (respace(assistant), assistant_end)},
        {"user": (user, respace(user_end))},
        {"user": (user.replace("###", "##"), user_end), "assistant": (assistant.replace("###", "##"), assistant_end)},
        {"preamble": "", "user": (user, user_end.strip() if "{eos}" in user_end else "{eos}" + user_end)},
    ]
    variants = [listed.model_copy(update=change) for change in changes]
    return chooser.choice([one for one in variants if one != listed]).model_copy(update={"name": f"near-{listed.name}"})


def make_up(chooser: random.Random) -> ChatFormat:
    frame, case = chooser.choice(FRAMES), chooser.choice([str, str.lower, str.upper])
    user, assistant = (frame.format(case(chooser.choice(words))) for words in (USER_WORDS, ASSISTANT_WORDS))
    separator = chooser.choice(["\n", "\n", "\n\n"])
    closing = "{eos}" + chooser.choice(["", separator])
    return ChatFormat(name="made-up", user=(user, separator), assistant=(assistant, closing))


def load(split: Literal["tuning", "frozen"]) -> list[Recipe]:
    """What was drawn for each one's seed. They are kept in files, so that the catalogue cannot change them."""
    return TypeAdapter(list[Recipe]).validate_json(Path(__file__).with_name(f"{split}.json").read_bytes())
