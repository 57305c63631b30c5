"""The state of one run of the `propose` task, and the steps that the sender and the follower share."""

import logging
from datetime import timedelta
from typing import Any

from huggingface_hub import DiscussionWithDetails
from prometheus_client import Counter
from sqlalchemy.orm import Session

from chatplate.db.models import Job, JobState, Model, Proposal, now
from chatplate.db.models import ProposalState as State
from chatplate.errors import ConflictError
from chatplate.hub.cache import Downloads
from chatplate.hub.checkpoint import Checkpoint
from chatplate.hub.edit import edited_files, hashes_of
from chatplate.services import audit, bot_controls, jobs, proposals, reverification
from chatplate.services.facts import facts_of
from chatplate.services.registry import Registry
from chatplate_workers.bot import policy
from chatplate_workers.hub_sync import open_head

OUTDATED_SECONDS = 3600  # the new verdict makes it due at once, so this only makes up for an outage
_MOVES = Counter("chatplate_worker_proposals", "Proposals that this worker has moved to each state.", ["state"])

logger = logging.getLogger(__name__)


class ProposalTask:
    def __init__(self, registry: Registry, proposal_id: int, cache: Downloads) -> None:
        self.registry, self.store, self._cache = registry, registry.store, cache
        with self.store.read() as session:
            self.proposal = proposals.get(session, proposal_id)
        self.report = self.proposal.verification.report
        self.commit = self.proposal.verification.revision.commit

    @property
    def state(self) -> str:
        return self.proposal.state

    @property
    def repo_id(self) -> str:
        return self.proposal.model.hub_id

    def open_head(self) -> Checkpoint:
        """Opens the default branch. After a rename, `repo_id` is the new name, unless that has verdicts of its own."""
        head = open_head(self.store, self.repo_id, self._cache)
        with self.store.read() as session:
            self.proposal.model.hub_id = session.get_one(Model, self.proposal.checkpoint_id).hub_id
        return head

    def awaits_approval(self) -> bool:
        """Whether it needs a person's approval now, as after a change of mode. If so, it goes back to `pending`."""
        if reason := bot_controls.reason_to_hold(self.proposal, self.registry.settings.bot_mode):
            self.move(State.PENDING, note=reason)
        return bool(reason)

    def awaits_verifier(self) -> bool:
        """Whether its verdict is an older verifier's. If so, the checkpoint is queued again; an approval is kept."""
        if not self.proposal.verification.is_outdated:
            return False
        if reason := self.reason_not_to_send():
            self.move(State.SKIPPED, note=reason)
            return True
        with self.store.write() as session:
            if self.move_in(session, State.APPROVED, note="", after=OUTDATED_SECONDS):
                reverification.queue(session, self.proposal.verification_id, "bot")
        return True

    def reason_not_to_send(self) -> str | None:
        """Why it must not be sent now: the template may have been yanked since, or may fail a newer check."""
        assert self.report.template
        faults = facts_of(self.store, self.report.template.source).errors
        with self.store.read() as session:
            return proposals.reason_not_to_send(session, session.get_one(Proposal, self.proposal.id), faults)

    def verified_files(self, head: Checkpoint) -> dict[str, bytes] | None:
        """The edited files, as the round-trip check loaded them. None when the checkpoint must be verified again."""
        if self.proposal.edit is None or not policy.is_same_model(head, self.commit):
            return None
        files = edited_files(head, self.report)
        if hashes_of(files) != self.proposal.hashes:
            raise ConflictError("The edit is not the one that was checked. Upgrade all workers, and verify it again.")
        return files

    def verify_again(self) -> Job | None:
        """Queues the first job's request again. None while that is running already, perhaps on an older commit."""
        with self.store.write() as session:
            first = session.get_one(Job, self.proposal.verification.job_id)
            job = jobs.add(session, jobs.repeat(first, self.repo_id), "bot")
        jobs.send(self.registry, job)
        return None if job.state == JobState.RUNNING else job

    def record_opt_out(self, pull_request: DiscussionWithDetails) -> None:
        if comment := policy.last_opt_out(pull_request):
            owner = bot_controls.owner_of(pull_request.repo_id)
            with self.store.write() as session:
                if not bot_controls.has_opted_in_since(session, owner, comment.created_at):
                    bot_controls.opt_out(session, owner, "bot", f"{comment.author} asked at {pull_request.url}")

    def move(self, state: str, *, after: float = 0, **values: Any) -> bool:
        """Sets the proposal's state, due `after` so many seconds. False if another has changed it meanwhile."""
        with self.store.write() as session:
            return self.move_in(session, state, after=after, **values)

    def move_in(self, session: Session, state: str, *, after: float = 0, **values: Any) -> bool:
        due = now() + timedelta(seconds=after)
        if not proposals.move(session, self.proposal, [self.state], state, due_at=due, **values):
            return False
        if state != self.state:
            audit.record(session, "bot", f"proposal.{state}", self.repo_id, values.get("url") or values.get("note"))
            _MOVES.labels(state).inc()
            facts = {"proposal": self.proposal.id, "model": self.repo_id, "state": state, "note": values.get("note")}
            logger.info("Proposal moved", extra=facts)
        for column, value in {"state": state, "hub_error": None, **values}.items():
            setattr(self.proposal, column, value)
        return True
