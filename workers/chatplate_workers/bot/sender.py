"""Takes one proposal to the Hub, at most once.

The commit call has no idempotency key, and its reply can be lost. So the proposal is marked `sending` before
the call, and from then on the bot only looks for the pull request.
"""

import logging
from typing import Any

from huggingface_hub import CommitOperationAdd, Discussion, get_token
from huggingface_hub.errors import HfHubHTTPError

from chatplate.db.models import Proposal, Verification
from chatplate.db.models import ProposalState as State
from chatplate.errors import ChatplateError, UnauthorizedError, UnavailableError
from chatplate.hub.checkpoint import open_on_hub
from chatplate.hub.client import hub_api
from chatplate.hub.edit import files_with_template
from chatplate.services import audit, proposals
from chatplate.services.facts import facts_of
from chatplate.services.pull_request_text import TITLE, describe
from chatplate.services.registry import Registry
from chatplate_workers.bot import policy

MAX_ATTEMPTS = 10

logger = logging.getLogger(__name__)


class Delivery:
    def __init__(self, registry: Registry, proposal_id: int) -> None:
        self._registry = registry
        with registry.store.read() as session:
            self._proposal: Proposal = proposals.get(session, proposal_id)
        self._repo_id = self._proposal.model.hub_id
        self._state = self._proposal.state

    def run(self) -> None:
        if self._state == State.APPROVED and self._registry.settings.bot_mode == "dry-run":
            self._move(State.PENDING, note="Dry run: nothing is sent.")
        elif self._state in (State.APPROVED, State.SENDING):
            try:
                self._deliver()
            except ChatplateError as error:
                self._try_later(str(error), hopeless=not isinstance(error, UnavailableError))
            except Exception:
                logger.exception("Proposal %s failed", self._proposal.id)
                self._try_later("The hub worker failed. The cause is in its log.")

    def _deliver(self) -> None:
        head = open_on_hub(self._repo_id)
        listed = policy.pull_requests(head.name)
        if ours := policy.ours_among(listed):
            self._adopt(ours)
        elif self._state == State.SENDING:
            self._try_later("The Hub's reply was lost, and no pull request has shown up.")
        elif objection := self._objection_to_template() or policy.objection(
            head, self._proposal.verification.revision.commit, listed
        ):
            self._move(State.SKIPPED, note=objection)
        elif not get_token():
            raise UnauthorizedError("The hub worker has no Hub token. Set HF_TOKEN, then approve this again.")
        else:
            template = self._proposal.verification.report.template
            assert template
            files = files_with_template(head, template.source)
            if self._move(State.SENDING, note="", attempts=0):
                self._commit(head.name, files)

    def _objection_to_template(self) -> str | None:
        """It may have been yanked since, or the checks may have grown."""
        store = self._registry.store
        with store.read() as session:
            verification = session.get_one(Verification, self._proposal.verification_id)
            assert verification.report.template
            faults = facts_of(store, verification.report.template.source).errors
            return proposals.objection_to_template(verification, faults)

    def _commit(self, repo_id: str, files: dict[str, bytes]) -> None:
        verification = self._proposal.verification
        with hub_api(repo_id) as api:
            try:
                commit = api.create_commit(
                    repo_id,
                    [CommitOperationAdd(path, content) for path, content in files.items()],
                    commit_message=TITLE,
                    commit_description=describe(verification.report),
                    create_pr=True,
                    parent_commit=verification.revision.commit,
                )
            except HfHubHTTPError as error:
                # Only a plain refusal proves that no pull request was made.
                if error.response.is_client_error and error.response.status_code != 408:
                    self._move(State.APPROVED)
                raise
        self._move(State.OPEN if commit.pr_url else State.SKIPPED, url=commit.pr_url, note="")

    def _adopt(self, pull_request: Discussion) -> None:
        state = State.OPEN if pull_request.status == "draft" else State(pull_request.status)
        self._move(state, url=pull_request.url, note="")

    def _try_later(self, note: str, *, hopeless: bool = False) -> None:
        attempts = self._proposal.attempts + 1
        state = self._state
        if hopeless or attempts >= MAX_ATTEMPTS:
            state = State.UNCONFIRMED if state == State.SENDING else State.FAILED
        self._move(state, note=note, attempts=attempts)

    def _move(self, state: str, **values: Any) -> bool:
        with self._registry.store.write() as session:
            moved = proposals.move(session, self._proposal, [self._state], state, **values)
            if moved and state != self._state:
                audit.record(
                    session, "bot", f"proposal.{state}", self._repo_id, values.get("url") or values.get("note")
                )
        if moved:
            self._state = state
        return moved
