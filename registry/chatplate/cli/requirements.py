"""The check that the `worker` extra is installed."""

from importlib.util import find_spec

from chatplate.errors import InvalidInputError


def require_worker_extra(alternative: str = "") -> None:
    if missing := [name for name in ("torch", "transformers", "llguidance") if not find_spec(name)]:
        raise InvalidInputError(
            f"Running models needs {missing[0]}. Install Chatplate with its worker extra "
            f"(in a checkout: pip install '.[worker]'){alternative}."
        )
