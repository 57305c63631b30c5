"""The service's log: one event a line, with its facts as fields, and with no secret in it."""

import json
import logging
import re
import sys
from datetime import UTC, datetime

from chatplate.settings import Settings

_SECRETS = re.compile(r"\bhf_(?!hub_|raise_)\w{12,}|\bchatplate_[\w-]{43}|(?<=://)[^\s/@\"]+(?=@)")
_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message"}


class _Formatter(logging.Formatter):
    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = {key: value for key, value in vars(record).items() if key not in _STANDARD_FIELDS}
        trace = self.formatException(record.exc_info) if record.exc_info else None
        if self._as_json:
            head = {"time": time, "level": record.levelname.lower(), "logger": record.name}
            event = head | {"message": record.getMessage()} | fields | ({"exception": trace} if trace else {})
            line = json.dumps(event, default=str)
        else:
            facts = "".join(f" {key}={json.dumps(value, default=str)}" for key, value in fields.items())
            line = f"{time[11:19]} {record.levelname} {record.getMessage()}{facts}" + (f"\n{trace}" if trace else "")
        return _SECRETS.sub("***", line)


def start_logging(settings: Settings) -> None:
    """Sets up the log. Callers put values in `extra`, so that a message's text stays fixed."""
    handler = logging.StreamHandler()
    is_json = settings.log_format == "json" if settings.log_format else not sys.stderr.isatty()
    handler.setFormatter(_Formatter(as_json=is_json))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(capture=True)
    for package in ("chatplate", "chatplate_workers"):
        logging.getLogger(package).setLevel(logging.INFO)
