"""Finds checkpoints with no template. The listing shortlists them, and the files at one commit decide."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial
from typing import Literal, NamedTuple

from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from chatplate.db.models import now
from chatplate.errors import ChatplateError, ForbiddenError, InvalidInputError, RateLimitError, UnavailableError
from chatplate.hub.cache import scratch_files
from chatplate.hub.checkpoint import Checkpoint
from chatplate.hub.client import seconds_until_allowed, spare_requests
from chatplate.services import bot_controls, hub_state, reverification, scans
from chatplate.services.registry import Registry
from chatplate_workers.bot import listing, policy
from chatplate_workers.bot.listing import Listed, Page, ScanQuery
from chatplate_workers.hub_sync import open_head

MAX_TRIES = 6  # for a page of the listing
MAX_REPOSITORY_TRIES = 3
THREADS = 8
BATCH = 64  # the most repositories that are handed to the threads at once

Ending = Literal["finished", "limit", "queue_full"]

logger = logging.getLogger(__name__)


class ScanResult(NamedTuple):
    outcome: str
    checkpoint: Checkpoint | None = None  # None when there is nothing to remember


@dataclass
class Scanner:
    """One run of a scan. It handles a page of the listing while it fetches the next, and then saves its place."""

    registry: Registry
    query: ScanQuery
    limit: int | None = None  # of jobs to queue
    min_downloads: int = 0
    dry_run: bool = False  # nothing is queued or remembered
    on_queued: Callable[[Listed], None] = lambda _: None
    on_progress: Callable[[str], None] = lambda _: None
    outcomes: Counter[str] = field(default_factory=Counter)
    _counted: set[str] = field(default_factory=set, init=False)  # queued for a proposal, before any page was read
    _threads: ThreadPoolExecutor = field(default_factory=partial(ThreadPoolExecutor, THREADS), init=False)

    def run(self, *, restart: bool = False) -> Ending:
        try:
            return "finished" if self._renew_proposals() and self._scan_pages(restart=restart) else "limit"
        except RateLimitError:
            return "queue_full"
        finally:
            self._threads.shutdown(cancel_futures=True)

    def _scan_pages(self, *, restart: bool) -> bool:
        name = self.query.name + (f"&downloads={self.min_downloads}" if self.min_downloads else "")
        with self.registry.store.read() as session:
            saved = scans.progress(session, name)
        place = saved.next_url if saved and not restart else None
        try:
            page, place = self._read_page(place or self.query.first_page())
        except ForbiddenError:  # the saved cursor has expired
            page, place = self._read_page(self.query.first_page())
        while True:
            wanted = [one for one in page if (one.downloads or 0) >= self.min_downloads]
            place = place if len(wanted) == len(page) else None  # the most downloaded come first
            next_page = self._threads.submit(listing.read_page, place) if place and spare_requests(2) > 1 else None
            if not self._scan_page(wanted):
                return False
            if not self.dry_run:
                with self.registry.store.write() as session:
                    scans.save_progress(session, name, place)
            self.on_progress(f"{self.outcomes.total():,} listed, {self.outcomes['queued']:,} queued")
            if place is None:
                return True
            page, place = self._read_page(place, next_page)

    def _renew_proposals(self) -> bool:
        """Queues the checkpoints whose proposals rest on an older verifier's verdict, listed by this scan or not."""
        with self.registry.store.read() as session:
            outdated = reverification.outdated_proposals(session)
        for hub_id, verification_id in outdated:
            if not self._room():
                return False
            if self._queue_again(verification_id, reverification.PROPOSALS_PLACE):
                self._counted.add(hub_id.lower())
                self._count(Listed(id=hub_id), "queued")
        return True

    def _room(self) -> int:
        return BATCH if self.limit is None else min(self.limit - self.outcomes["queued"], BATCH)

    def _count(self, one: Listed, outcome: str) -> None:
        self.outcomes[outcome] += 1
        if outcome == "queued":
            self.on_queued(one)

    def _queue_again(self, verification_id: int, place: int) -> bool:
        with self.registry.store.write() as session:
            return reverification.queue(session, verification_id, "scan", place, dry_run=self.dry_run)

    def _read_page(self, place: str, first_try: Future[Page] | None = None) -> Page:
        return self._with_retries(partial(listing.read_page, place), MAX_TRIES, first_try)

    def _scan_page(self, page: list[Listed]) -> bool:
        """Handles one page of the listing. False when it stopped at the limit."""
        keys = [one.id.lower() for one in page if not (one.private or one.gated)]
        with self.registry.store.write() as session:
            hub_state.hide(session, [one.id.lower() for one in page if one.private or one.gated])
            settled, known = scans.settled(session, keys), hub_state.known(session, keys)
            outdated = reverification.outdated_verdicts(session, known)
            opted_out = bot_controls.opted_out_among(session, keys)
        batch: list[Listed] = []
        for one in page:
            if (key := one.id.lower()) in self._counted:
                continue
            if not self._room():
                return False
            old, place = outdated.get(key), scans.place_for(one.downloads or 0)
            if old and one.sha in (None, old.commit) and self._queue_again(old.id, place):
                self._count(one, "queued")
            elif cause := one.ruled_out_as():
                self._count(one, cause)
            elif one.sha and (key, one.sha) in settled:
                self._count(one, "unchanged")
            elif key in opted_out:
                self._count(one, "opted_out")
            else:
                batch.append(one)
            if batch and len(batch) >= spare_requests(self._room()):
                self._scan_batch(batch, known)
                batch = []
        self._scan_batch(batch, known)
        return True

    def _scan_batch(self, batch: list[Listed], known: Collection[str]) -> None:
        """Reads repositories concurrently, and queues each in its order while the later ones are still being read."""
        # A listing can lag. That does no harm to a new repository, whose job asks the Hub again.
        reads = [partial(_read, self.registry, one.id, None if one.id.lower() in known else one) for one in batch]
        if batch:
            self._wait(0)
        for one, read, first_try in zip(batch, reads, [self._threads.submit(read) for read in reads], strict=True):
            try:
                result = self._with_retries(read, MAX_REPOSITORY_TRIES, first_try)
            except UnavailableError as error:
                if error.code == "download_limit":
                    raise
                self._read_page(self.query.first_page())  # which raises in an outage. One bad repository stops no scan
                logger.warning("A repository cannot be read", extra={"model": one.id, "cause": str(error)})
                result = ScanResult("unreadable")
            with self.registry.store.write() as session:
                outcome = result.outcome if self.dry_run else _remember(session, result, one.downloads)
            self._count(one, outcome)

    def _wait(self, seconds: float) -> None:
        if (seconds := max(seconds, seconds_until_allowed())) > 0:
            self.on_progress(f"Waiting {seconds:.0f} s for the Hub")
            time.sleep(seconds)

    def _with_retries[T](self, step: Callable[[], T], most_tries: int, first_try: Future[T] | None) -> T:
        """Returns the step's result. `first_try` is the same step, if a thread has started on it."""
        tries = 0
        while True:
            try:
                if first_try and not tries:
                    return first_try.result()
                self._wait(tries and 2 ** (tries - 1) - 1)
                return step()
            except UnavailableError as error:
                if (tries := tries + 1) == most_tries or error.code == "download_limit":
                    message = f"{error} The same command goes on from where this stopped."
                    raise UnavailableError(message, code=error.code) from error


def _read(registry: Registry, hub_id: str, listed: Listed | None = None) -> ScanResult:
    """Reads a repository's files, to decide whether it needs a verification. An outage raises."""
    checkpoint = None
    with scratch_files() as cache:
        try:
            if listed and (checkpoint := listed.checkpoint()):
                checkpoint = replace(checkpoint, cache=cache)
            else:
                checkpoint = open_head(registry.store, hub_id, cache, add_if_new=False)
                with registry.store.read() as session:
                    key = checkpoint.name.lower()
                    if (key, checkpoint.revision) in scans.settled(session, [key]):
                        return ScanResult("unchanged")
            if checkpoint.restricted:  # not remembered, since that can change with no commit
                return ScanResult("restricted")
            if policy.has_template(checkpoint):
                return ScanResult("has_template", checkpoint)
            is_causal = listed and listed.is_causal()  # which spares the request for its config
            is_unfit = listing.lacks_files(checkpoint) or (
                not is_causal and listing.cannot_run(checkpoint.settings("config.json"))
            )
            return ScanResult("unsupported" if is_unfit else "queued", checkpoint)
        except (UnavailableError, SQLAlchemyError, OSError):
            raise
        except Exception as error:  # a card's metadata can make huggingface_hub raise anything
            logger.info("A repository cannot be read", extra={"model": hub_id, "cause": str(error)})
            is_lasting = isinstance(error, InvalidInputError)  # a bad file stays bad until the next commit
            return ScanResult("unreadable", checkpoint if is_lasting else None)


def _remember(session: Session, result: ScanResult, downloads: int | None = None) -> str:
    """Queues its job if it needs one, and returns the outcome."""
    outcome, checkpoint = result
    if checkpoint and outcome != "queued":
        scans.note_read(session, checkpoint.name, checkpoint.revision)
    elif checkpoint and not scans.queue_job(session, checkpoint, downloads or checkpoint.downloads):
        return "running"
    return outcome


def follow_hint(registry: Registry, key: str) -> str | None:
    """Looks at one repository as a scan would, and returns the outcome. If it fails, the next scan makes up for it."""
    with registry.store.write() as session:
        until = scans.claim_hint(session, key)
    if until is None:
        return None
    outcome = "unreadable"
    with suppress(UnavailableError, RateLimitError):
        result = _read(registry, key)  # also after an opt-out, since it may have turned private
        with registry.store.write() as session:
            outcome = "opted_out" if bot_controls.opt_out_of(session, key) else _remember(session, result)
    if outcome != "running":  # that job may be on an older commit, so the hint comes due again
        with registry.store.write() as session:
            scans.finish_hint(session, key, until)
    return outcome


def run_if_due(registry: Registry, query: ScanQuery) -> Ending | None:
    """Runs a scan if CHATPLATE_SCAN_HOURS have passed since it last ended, by the time in the store."""
    with registry.store.read() as session:
        saved = scans.progress(session, query.name)
    due = now() - timedelta(hours=registry.settings.scan_hours)
    if saved and not saved.next_url and saved.finished_at and saved.finished_at > due:
        return None
    scan = Scanner(registry, query)
    try:
        ending = scan.run()
    except ChatplateError as error:
        logger.warning("Scan stopped", extra={"scan": query.name, "cause": str(error)})
        raise
    logger.info("Scan ended", extra={"scan": query.name, "ending": ending, **scan.outcomes})
    return ending
