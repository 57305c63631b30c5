"""Settings, from CHATPLATE_* environment variables."""

import os
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

from platformdirs import user_data_path
from pydantic import BaseModel, ByteSize, Field, ValidationError

from chatplate.errors import InvalidInputError

BotMode = Literal["dry-run", "approve", "auto"]


class Settings(BaseModel, frozen=True, extra="forbid"):
    home: Path = Field(default_factory=lambda: user_data_path("chatplate"))
    # URLs can hold passwords, so they stay out of the repr.
    database_url: str | None = Field(default=None, repr=False)
    broker_url: str | None = Field(default=None, repr=False)
    url: str | None = None  # a remote registry, for the command line and the client
    token: str | None = Field(default=None, repr=False)
    rate_limit: int = Field(default=240, ge=1)  # costly requests a minute, for each anonymous address
    proxies: int = Field(default=0, ge=0)  # how many in front of the web app may set X-Forwarded-For
    public_url: str | None = Field(default=None, pattern=r"^https?://[^\s<>()]+$")
    probe_host: str = "127.0.0.1"  # where a worker's --probe-port listens
    log_format: Literal["json", "text"] | None = None  # None: text on a terminal

    bot_mode: BotMode = "dry-run"
    bot_operator: str | None = Field(default=None, max_length=300)  # Markdown: who runs it, and how to reach them
    bot_daily_cap: int = Field(default=50, ge=0)
    bot_owner_cap: int = Field(default=5, ge=0)
    scan: str | None = None
    scan_hours: float = Field(default=6, gt=0, le=24 * 365)
    visibility_hours: float = Field(default=6, gt=0, le=24 * 365)
    webhook_secret: str | None = Field(default=None, repr=False)

    hf_read_token: str | None = Field(default=None, repr=False)
    hub_timeout: float = Field(default=60, gt=0, le=3600)
    disk_budget: ByteSize = ByteSize(100 * 2**30)  # for each worker
    memory_limit: ByteSize | None = None  # a container's, which the machine's own figures do not show
    job_time_limit: float = Field(default=2 * 3600, gt=0)

    def __init__(self, **given: Any) -> None:
        # pydantic-settings would do this, but it is slow to import.
        variables = {name.lower(): value for name, value in os.environ.items() if value}
        found = {name: variables[key] for name in Settings.model_fields if (key := f"chatplate_{name}") in variables}
        super().__init__(**found | given)

    def store_url(self) -> str:
        return self.database_url or f"sqlite:///{quote(str(self.in_home('store.sqlite')))}"

    def has_store(self) -> bool:
        return bool(self.database_url) or (self.home.expanduser() / "store.sqlite").exists()

    def in_home(self, file: str) -> Path:
        home = self.home.expanduser().absolute()
        try:
            home.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise InvalidInputError(
                f"Cannot create {home}: {error.strerror}. Set CHATPLATE_HOME to a folder that you can write."
            ) from error
        return home / file


def load_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        problem = error.errors()[0]
        raise InvalidInputError(f"CHATPLATE_{str(problem['loc'][0]).upper()}: {problem['msg']}.") from None
