"""The chat format that an axolotl or LLaMA-Factory config names. Both trainers' users paste theirs into model cards."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from chatplate.plain_yaml import load_yaml

MAX_CONFIGS = 4  # PyYAML reads about 100 kB a second
MAX_BRACKETS = 200  # each one that is open slows every later token
MAX_DATASETS = 200
MAX_PROMPT_CHARS = 4000


def _by_trainer_name(names: Mapping[str, str]) -> dict[str, str]:
    return {theirs: ours for ours, listed in names.items() for theirs in listed.split()}


# Each table pairs a catalogue format with the trainer's names for it. A name is listed when it writes the same
# delimiters around one exchange; BOS and the default system prompt may differ. A shared name is not enough:
# LLaMA-Factory's `zephyr` and FastChat's `alpaca` place their newlines otherwise.
# From hiyouga/LLaMA-Factory: src/llamafactory/data/template.py
LLAMA_FACTORY_TEMPLATES = _by_trainer_name(
    {
        "alpaca": "alpaca",
        "baichuan": "baichuan",
        "baichuan-2": "baichuan2",
        "chatglm-2": "chatglm2",
        "chatml": "chatml chatml_de cpm3 cpm4 dbrx falcon_h1 intern2 marco opencoder qwen qwen3 qwen3_nothink smollm "
        "smollm2 yi",
        "command-r": "cohere",
        "deepseek-chat": "deepseek",
        "deepseek-coder": "deepseekcoder",
        "deepseek-v3": "deepseek3 deepseekr1",
        "exaone-3": "exaone",
        "gemma": "gemma gemma2 gemma3 gemma3n",
        "glm-4": "codegeex4 glm4",
        "granite": "granite3 granite4",
        "hunyuan-a13b": "hunyuan",
        "internlm": "intern",
        "kimi": "moonlight",
        "llama-2": "llama2 llama2_zh",
        "llama-3": "llama3 mllama skywork_o1",
        "llama-4": "llama4",
        "minicpm": "cpm",
        "mistral-3": "mistral",
        "mistral-7-tekken": "mistral_small",
        "mistral-tekken": "ministral pixtral",
        "openchat": "openchat",
        "phi-3": "phi phi_small",
        "phi-4": "phi4",
        "solar": "solar",
        "vicuna": "vicuna",
    }
)
# `chat_template:`, from axolotl-ai-cloud/axolotl: src/axolotl/utils/chat_templates/templates/
AXOLOTL_TEMPLATES = _by_trainer_name(
    {
        "alpaca-no-preamble": "alpaca",
        "chatml": "chatml qwen_25 qwen3",
        "command-r": "aya cohere",
        "deepseek-v3": "deepseek_v3",
        "exaone-3": "exaone",
        "gemma": "gemma gemma3 gemma3n",
        "llama-3": "llama3",
        "llama-4": "llama4",
        "metharme": "metharme",
        "mistral": "inst mistral_v1",
        "mistral-3": "mistral_v2v3",
        "mistral-7-tekken": "mistral_v7_tekken",
        "mistral-tekken": "mistral_v3_tekken",
        "phi-3": "phi_3 phi_35",
        "phi-4": "phi_4",
    }
)
# `conversation:` of a `sharegpt` dataset: FastChat's names, and those that axolotl registers there.
AXOLOTL_CONVERSATIONS = _by_trainer_name(
    {
        "chatml": "chatml chatml_glaive",
        "llama-2": "llama-2",
        "llama-3": "llama3",
        "mistral": "mistral",
        "vicuna": "vicuna_v1.1",
        "zephyr": "zephyr",
    }
)
# A dataset's `type:`, up to its dot, where that alone fixes the format.
AXOLOTL_TYPES = _by_trainer_name({"alpaca": "alpaca gpteacher", "chatml": "alpaca:chatml chatml", "llama-3": "llama3"})

AXOLOTL_KEY = re.compile(r"^(?:datasets|chat_template):", re.MULTILINE)
# `template` is a common word, so it counts only beside the trainer's name or another of its arguments.
_LLAMA_FACTORY = re.compile(r"llama[ _-]?factory|model_name_or_path|finetuning_type|cutoff_len", re.IGNORECASE)
_TEMPLATE_ARGUMENT = re.compile(r"""(?:--template[ =]|(?<![\w.-])(?:top\.)?template["']?[:=]) {0,4}["']?([\w.-]+)""")


@dataclass
class TrainerClaims:
    formats: list[str] = field(default_factory=list)  # names in the catalogue
    keeps_parent: bool = False  # it trained with the template of the base model's tokenizer
    custom_prompts: list[tuple[str, str]] = field(default_factory=list)  # the text before and after an instruction


def read_trainer_claims(blocks: Sequence[str], prose: str) -> TrainerClaims:
    """Reads trainer configs from a card's code blocks, and the text around them."""
    claims = TrainerClaims()
    for block in [block for block in blocks if AXOLOTL_KEY.search(block)][:MAX_CONFIGS]:
        _read_axolotl(_parse_yaml(block), claims)
    is_named = bool(_LLAMA_FACTORY.search(prose))
    for block in blocks:
        if is_named or _LLAMA_FACTORY.search(block):
            names = _TEMPLATE_ARGUMENT.findall(re.sub(r"(?m)^[ \t]*#.*", "", block))
            claims.formats += [LLAMA_FACTORY_TEMPLATES.get(name, "") for name in names]
    claims.formats = list(dict.fromkeys(filter(None, claims.formats)))
    return claims


def _parse_yaml(block: str) -> Mapping[str, Any]:
    if block.count("[") + block.count("{") > MAX_BRACKETS:
        return {}
    try:
        config = load_yaml(block, lenient=True)
    except ValueError:
        return {}
    return config if isinstance(config, dict) else {}


def _text(section: Mapping[str, Any], key: str) -> str:
    value = section.get(key)
    return value if isinstance(value, str) else ""


def _read_axolotl(config: Mapping[str, Any], claims: TrainerClaims) -> None:
    """Adds the format of each dataset, by its type. Only some types use the top-level `chat_template`."""
    listed = config.get("datasets")
    datasets = [one for one in listed[:MAX_DATASETS] if isinstance(one, dict)] if isinstance(listed, list) else []
    for dataset in datasets or [{}]:
        if isinstance(dataset.get("type"), dict):
            claims.custom_prompts += _custom_prompt(dataset["type"])
            continue
        kind = _text(dataset, "type").split(".")
        template = _text(dataset, "chat_template") or _text(config, "chat_template")
        if kind[0] == "sharegpt":
            conversation = _text(dataset, "conversation") or template or "vicuna_v1.1"
            claims.formats.append(AXOLOTL_CONVERSATIONS.get(conversation, ""))
        elif "chat_template" in kind or (template and not kind[0]):
            if not template and not (_text(dataset, "chat_template_jinja") or _text(config, "chat_template_jinja")):
                template = "tokenizer_default"
            claims.keeps_parent |= template.startswith("tokenizer_default")
            claims.formats.append(AXOLOTL_TEMPLATES.get(template.removeprefix("tokenizer_default_fallback_"), ""))
        else:
            claims.formats.append(AXOLOTL_TYPES.get(kind[0], ""))


def _custom_prompt(spec: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    turn, system = _text(spec, "no_input_format") or _text(spec, "format"), _text(spec, "system_prompt")
    prompt = (_text(spec, "system_format") or "{system}") + turn if system and "{system}" not in turn else turn
    if len(prompt) + len(system) * prompt.count("{system}") > MAX_PROMPT_CHARS:
        return
    # A chat has no second field, so `{input}` goes, with the blank space that set it apart.
    prompt = re.sub(r"(?<=\{instruction\})\s*\{input\}|\{input\}", "", prompt).replace("{system}", system)
    opening, found, header = prompt.partition("{instruction}")
    if found and header.strip() and not re.search("[\ud800-\udfff]", prompt):  # YAML can spell a lone surrogate
        yield opening, header
