"""Finds checkpoints with no template. The listing shortlists them, and the files at one commit decide."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from sqlalchemy.exc import SQLAlchemyError

from chatplate.errors import ForbiddenError, InvalidInputError, RateLimitError, UnavailableError
from chatplate.hub.cache import scratch_files
from chatplate.hub.client import seconds_until_allowed
from chatplate.services import bot_controls, reverification, scans, verifications
from chatplate.services.registry import Registry
from chatplate_workers.bot import listing, policy
from chatplate_workers.bot.listing import Listed, Query
from chatplate_workers.sighting import open_head

MAX_TRIES = 6

T = TypeVar("T")
Ending = Literal["finished", "limit", "queue_full"]

logger = logging.getLogger(__name__)


@dataclass
class Scan:
    """It holds one page at a time, and saves its place after each."""

    registry: Registry
    query: Query
    limit: int | None = None  # of jobs to queue
    min_downloads: int = 0
    dry_run: bool = False  # nothing is queued or remembered
    on_queued: Callable[[Listed], None] = lambda _: None
    on_progress: Callable[[str], None] = lambda _: None
    on_step: Callable[[], None] = lambda: None  # a sign of life
    outcomes: Counter[str] = field(default_factory=Counter)
    _counted: set[str] = field(default_factory=set, init=False)  # queued for a proposal, before any page was read

    def run(self, *, restart: bool = False) -> Ending:
        if ending := self._renew_proposals():
            return ending
        name = self.query.name + (f"&downloads={self.min_downloads}" if self.min_downloads else "")
        with self.registry.store.read() as session:
            saved = scans.progress(session, name)
        place = saved.next_url if saved and not restart else None
        try:
            page, place = self._read(place or self.query.first_page())
        except ForbiddenError:  # the saved cursor has expired
            page, place = self._read(self.query.first_page())
        while True:
            wanted = [one for one in page if (one.downloads or 0) >= self.min_downloads]
            if ending := self._go_through(wanted):
                return ending
            place = place if len(wanted) == len(page) else None  # the most downloaded come first
            if not self.dry_run:
                with self.registry.store.write() as session:
                    scans.save_progress(session, name, place)
            self.on_progress(f"{self.outcomes.total():,} listed, {self.outcomes['queued']:,} queued")
            if place is None:
                return "finished"
            page, place = self._read(place)

    def _renew_proposals(self) -> Ending | None:
        """Those on an older verifier's verdict, whether or not this scan's listing shows their checkpoints."""
        with self.registry.store.read() as session:
            outdated = reverification.behind_proposals(session)
        for hub_id, verification_id in outdated:
            self.on_step()
            if self.outcomes["queued"] == self.limit:
                return "limit"
            try:
                is_queued = self._queue_again(verification_id, reverification.PROPOSALS_PLACE)
            except RateLimitError:
                return "queue_full"
            if is_queued:
                self._counted.add(hub_id.lower())
                self.outcomes["queued"] += 1
                self.on_queued(Listed(id=hub_id))
        return None

    def _queue_again(self, verification_id: int, place: int) -> bool:
        with self.registry.store.write() as session:
            return reverification.queue(session, verification_id, "scan", place, dry_run=self.dry_run)

    def _read(self, place: str) -> tuple[list[Listed], str | None]:
        return self._patiently(lambda: listing.read_page(place), MAX_TRIES)

    def _go_through(self, page: list[Listed]) -> Ending | None:
        ruled_out = [one.ruled_out_as() for one in page]
        keys = [one.id.lower() for one, cause in zip(page, ruled_out, strict=True) if not cause]
        with self.registry.store.write() as session:
            verifications.hide(session, [one.id.lower() for one in page if one.private or one.gated])
            settled = scans.settled(session, keys)
            public = [one.id.lower() for one in page if not (one.private or one.gated)]
            outdated = reverification.outdated_verdicts(session, public)
        for one, cause in zip(page, ruled_out, strict=True):
            if (key := one.id.lower()) in self._counted:
                continue
            if self.outcomes["queued"] == self.limit:
                return "limit"
            try:
                old, place = outdated.get(key), scans.place_for(one.downloads or 0)
                if old and one.sha in (None, old.commit) and self._queue_again(old.id, place):
                    outcome = "queued"
                else:
                    outcome = cause or ("unchanged" if one.sha and (key, one.sha) in settled else self._look(one))
            except RateLimitError:
                return "queue_full"
            self.outcomes[outcome] += 1
            if outcome == "queued":
                self.on_queued(one)
        return None

    def _look(self, one: Listed) -> str:
        try:
            return self._patiently(lambda: look_at(self.registry, one.id, one.downloads, dry_run=self.dry_run), 3)
        except UnavailableError as error:
            self._read(self.query.first_page())  # which raises in an outage. One bad repository must not stop a scan
            logger.warning("A repository cannot be read", extra={"model": one.id, "cause": str(error)})
            return "unreadable"

    def _patiently(self, step: Callable[[], T], most_tries: int) -> T:
        tries, wait = 0, 0.0
        while True:
            if (wait := max(wait, seconds_until_allowed())) > 0:
                self.on_progress(f"Waiting {wait:.0f} s for the Hub")
            deadline = time.monotonic() + wait
            self.on_step()
            while (left := deadline - time.monotonic()) > 0:
                time.sleep(min(left, 10))
                self.on_step()
            try:
                return step()
            except UnavailableError as error:
                if (tries := tries + 1) == most_tries:
                    raise UnavailableError(f"{error} The same command goes on from where this stopped.") from error
                wait = 2 ** (tries - 1)


def look_at(registry: Registry, hub_id: str, downloads: int | None = None, *, dry_run: bool = False) -> str:
    """Queues the repository if its files call for that, and names the outcome. An outage raises."""
    with registry.store.read() as session:
        if bot_controls.opt_out_of(session, hub_id):
            return "opted_out"
    with scratch_files() as cache:
        checkpoint = None
        try:
            checkpoint = open_head(registry.store, hub_id, cache, add_if_new=False)
            with registry.store.read() as session:
                key = checkpoint.name.lower()
                if (key, checkpoint.revision) in scans.settled(session, [key]):
                    return "unchanged"
            if checkpoint.restricted:  # not remembered, since that can change with no commit
                return "restricted"
            if policy.has_template(checkpoint):
                outcome = "has_template"
            elif listing.lacks_files(checkpoint) or listing.cannot_run(checkpoint.settings("config.json")):
                outcome = "unsupported"
            else:
                outcome = "queued"
        except (UnavailableError, SQLAlchemyError, OSError):
            raise
        except Exception as error:  # a card's metadata can make huggingface_hub raise anything
            logger.info("A repository cannot be read", extra={"model": hub_id, "cause": str(error)})
            outcome = "unreadable"
            checkpoint = checkpoint if isinstance(error, InvalidInputError) else None  # only a bad file lasts
    if checkpoint and not dry_run:
        with registry.store.write() as session:
            if outcome != "queued":
                scans.note_read(session, checkpoint.name, checkpoint.revision)
            elif not scans.queue_job(session, checkpoint, downloads or checkpoint.downloads):
                return "running"
    return outcome
