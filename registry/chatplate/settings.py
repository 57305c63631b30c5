"""Settings, from CHATPLATE_* environment variables."""

from pathlib import Path
from typing import Literal

from platformdirs import user_data_path
from pydantic import Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from chatplate.errors import InvalidInputError

BotMode = Literal["dry-run", "approve", "auto"]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="CHATPLATE_", env_ignore_empty=True, frozen=True)

    home: Path = Field(default_factory=lambda: user_data_path("chatplate"))
    # URLs can hold passwords, so they stay out of the repr.
    database_url: str | None = Field(default=None, repr=False)
    broker_url: str | None = Field(default=None, repr=False)
    bot_mode: BotMode = "dry-run"
    url: str | None = None  # a remote registry, for the command line and the client
    token: str | None = Field(default=None, repr=False)
    rate_limit: int = Field(default=240, ge=1)  # costly requests a minute, for each anonymous address
    proxies: int = Field(default=0, ge=0)  # how many in front of the web app may set X-Forwarded-For

    def store_url(self) -> str:
        return self.database_url or f"sqlite:///{self._embedded('store.sqlite')}"

    def has_store(self) -> bool:
        return bool(self.database_url) or (self.home.expanduser() / "store.sqlite").exists()

    def queue_url(self) -> str:
        # A file of its own: the transport takes the write lock at every poll.
        return self.broker_url or f"sqla+sqlite:///{self._embedded('broker.sqlite')}"

    def _embedded(self, file: str) -> Path:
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
