"""The check that the `worker` extra is installed."""

from importlib.util import find_spec

from chatplate.errors import InvalidInputError

# One that is missing would otherwise surface mid-job, as a fault of the checkpoint.
_WORKER_MODULES = ("torch", "transformers", "llguidance", "accelerate", "peft", "sentencepiece")


def require_worker_extra(alternative: str = "") -> None:
    if missing := [name for name in _WORKER_MODULES if not find_spec(name)]:
        raise InvalidInputError(
            f"Running models needs {missing[0]}. Install Chatplate with its worker extra "
            f"(in a checkout: pip install '.[worker]'){alternative}."
        )
