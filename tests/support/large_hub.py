"""A stand-in Hub with a long listing, most of which a scan can rule out."""

from tests.support.hub import StandInHub

FILES = {"config.json": b"{}", "model.safetensors": b"", "tokenizer.json": b"{}", "tokenizer_config.json": b"{}"}
SHORTLISTED_ONE_IN = 200
_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}" * 40
_RULED_OUT = [
    {"config": {"tokenizer_config": {"chat_template": _TEMPLATE}}},
    {"config": {"chat_template_jinja": _TEMPLATE}},
    {"gguf": {"chat_template": _TEMPLATE}},
    {"siblings": [{"rfilename": name} for name in (*FILES, "chat_template.jinja")]},
    {"siblings": [{"rfilename": "README.md"}]},
    {"pipeline_tag": "text-to-image"},
    {"config": {"architectures": ["BertForMaskedLM"]}},
    {"gated": "manual"},
]


class LargeHub(StandInHub):
    """Only the repositories that the listing cannot rule out have files."""

    def __init__(self, size, one_in=SHORTLISTED_ONE_IN):
        super().__init__()
        self.size = size
        self.real = {at: self.add(FILES, f"real/{at}", downloads=size - at) for at in range(0, size, one_in)}

    def entries(self, start):
        for at in range(start, self.size):
            plain = {"id": f"other/{at}", "sha": f"{at:040x}", "downloads": self.size - at}
            plain["siblings"] = [{"rfilename": name} for name in FILES]
            yield self.real[at].listed() if at in self.real else plain | _RULED_OUT[at % len(_RULED_OUT)]
