"""A seeded fault run: real workers and tiny models, while the Hub fails and processes are killed."""

import os
import random
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle

import psutil
from flask import request
from sqlalchemy import select, update

from chatplate.chat.catalogue import formats
from chatplate.db.models import Job, Proposal, Verification, now
from chatplate.services import bot_controls, jobs, proposals, queue
from chatplate.services.pull_request_text import TITLE
from chatplate.services.registry import Registry
from chatplate.settings import Settings
from tests.support import servers
from tests.support.hub import BOT_TOKEN, DROP_REPLY, HANG, StandInHub

# Half the repositories should get a pull request. The others are of these kinds.
FORBIDDEN = ("base", "ships_one", "gains_one", "offered_one", "closed_before", "opted_out", "no_discussions")
HUB_FAULTS = (429, 500, HANG, DROP_REPLY)
FAULT_RATE, COMMIT_FAULT_RATE = 0.02, 0.4
HUB_TIMEOUT = 3
JOBS_PER_FAULT = 2
STALL_SECONDS = 600


class FaultRun:
    def __init__(self, folder, models, count, seed, database_url=None, workers=2):
        self.folder, self.chooser, self.hub_chooser = folder, random.Random(seed), random.Random(seed + 1)
        self.tally, self.hub = Counter(), StandInHub()
        self.hub.hang_seconds = HUB_TIMEOUT + 1
        self.redis_port, self.redis = database_url and servers.free_port(), ExitStack()
        broker_url = database_url and f"redis://127.0.0.1:{self.redis_port}/0"
        settings = {"home": folder / "home", "database_url": database_url, "broker_url": broker_url, "bot_mode": "auto"}
        settings |= {"bot_daily_cap": count, "bot_owner_cap": count, "hub_timeout": HUB_TIMEOUT, "disk_budget": "4MB"}
        self.registry = Registry(Settings(**settings))
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("CHATPLATE_")}
        self.environment |= {f"CHATPLATE_{name.upper()}": str(value) for name, value in settings.items() if value}
        self.environment |= {"HF_ENDPOINT": self.hub.url, "HF_TOKEN": BOT_TOKEN, "HF_HUB_DISABLE_TELEMETRY": "1"}
        self.environment |= {"HF_HUB_DISABLE_XET": "1", "OMP_NUM_THREADS": "1"}
        self.workers = {(name, number): None for name in ("gpu", "hub") for number in range(workers)}
        self.back_at = dict.fromkeys(self.workers, 0)
        kinds = [
            *["wanted"] * (count - count // 2),
            *(kind for kind, _ in zip(cycle(FORBIDDEN), range(count // 2), strict=False)),
        ]
        self.chooser.shuffle(kinds)
        self.kinds = {self.add_repository(number, kind, *models).id: kind for number, kind in enumerate(kinds)}
        self.commit_faults = cycle([*HUB_FAULTS, "kill"])

    def add_repository(self, number, kind, base, chat):
        repo = self.hub.add(base if kind == "base" else chat, f"{kind.replace('_', '-')}/model-{number}")
        repo.discussions_disabled = kind == "no_discussions"
        if kind == "ships_one":
            repo.commit({"chat_template.jinja": formats()["chatml"].template().source.encode()})
        elif kind == "offered_one":
            repo.open_pull_request("Update files", {"chat_template.jinja": b"theirs"}, author="someone")
        elif kind == "closed_before":
            repo.open_pull_request(TITLE, status="closed", author="an-earlier-bot")
        return repo

    def hub_fault(self, route):
        repo_id = "/".join(request.view_args[key] for key in ("owner", "name")) if request.view_args else None
        if route == "preupload" and self.kinds.get(repo_id) == "gains_one":  # as late as the bot can still see it
            self.hub.repos[repo_id].commit({"chat_template.jinja": b"theirs"})
        if self.hub_chooser.random() >= (COMMIT_FAULT_RATE if route == "commit" else FAULT_RATE):
            return None
        fault = next(self.commit_faults) if route == "commit" else self.hub_chooser.choice(HUB_FAULTS)
        self.tally[f"hub {fault}{' on commit' * (route == 'commit')}"] += 1
        for key in self.workers if fault == "kill" else []:  # the sender, between its call and the answer
            if key[0] == "hub":
                self.kill(key)
        return fault

    def revive(self):
        for key, process in self.workers.items():
            if process and process.poll() not in (None, -9):
                causes = "\n".join(line for line in self.log().splitlines() if '"critical"' in line)
                raise AssertionError(f"A {key[0]} worker ended by itself:\n{causes or self.log()[-3000:]}")
            if (process is None or process.poll() is not None) and time.monotonic() >= self.back_at[key]:
                with (self.folder / "workers.log").open("a") as log:
                    command = [sys.executable, "-m", "chatplate", "worker", "--queue", key[0]]
                    self.workers[key] = subprocess.Popen(command, env=self.environment, stdout=log, stderr=log)

    def log(self):
        return (self.folder / "workers.log").read_text()

    def kill(self, key, down_for=0):
        self.back_at[key] = time.monotonic() + down_for
        self.workers[key].kill()

    def one_worker(self, name):
        return self.chooser.choice([key for key in self.workers if key[0] == name])

    def kill_gpu_worker(self):
        # A long absence leaves its job to the lease and to the other worker.
        self.kill(self.one_worker("gpu"), self.chooser.choice([0, 0, 20]) if len(self.workers) > 2 else 0)

    def kill_hub_worker(self):
        self.kill(self.one_worker("hub"))

    def kill_pool_process(self):
        with suppress(psutil.Error, IndexError):
            return psutil.Process(self.workers[self.chooser.choice(list(self.workers))].pid).children()[0].kill()
        return False

    def kill_job_process(self):
        def running():
            self.revive()
            with suppress(psutil.Error):
                tops = [
                    psutil.Process(one.pid) for key, one in self.workers.items() if key[0] == "gpu" and not one.poll()
                ]
                return [job for top in tops for pool in top.children() for job in pool.children()] or self.is_idle()

        with suppress(psutil.Error):
            found = servers.wait_for(running)
            return found is not True and found[0].kill()

    def restart_broker(self):
        """With every message lost."""
        if self.redis_port:
            self.redis.close()
            time.sleep(1)
            self.redis.enter_context(servers.redis(self.redis_port))
        else:
            (self.folder / "home/broker.sqlite").unlink(missing_ok=True)

    def double_messages(self):
        for task, table in ((queue.VERIFY_TASK, Job), (queue.PROPOSE_TASK, Proposal)):
            for row in self.rows(table)[-10:] * 2:
                queue.send(self.registry.celery, task, row.id)

    def rows(self, table):
        with self.registry.store.read() as session:
            return session.scalars(select(table).order_by(table.created_at)).all()

    def is_idle(self):
        return all(job.state not in jobs.ACTIVE for job in self.rows(Job))

    def until(self, condition):
        servers.wait_for(lambda: self.revive() or time.sleep(0.2) or condition(), STALL_SECONDS)

    def run(self):
        with self.cleaning_up():
            if self.redis_port:
                self.redis.enter_context(servers.redis(self.redis_port))
            with self.registry.store.write() as session:
                bot_controls.opt_out(session, "opted-out", "run")
            for repo_id in list(self.kinds) * 2:
                jobs.submit(self.registry, repo_id)
            self.hub.chaos = self.hub_fault
            injections = [self.kill_gpu_worker, self.kill_job_process, self.kill_hub_worker]
            injections += [self.restart_broker, self.double_messages, *[self.kill_pool_process] * (len(self.kinds) > 6)]
            self.chooser.shuffle(injections)
            for ended, inject in zip(
                range(1, len(self.kinds), 1 if len(self.kinds) < 10 else JOBS_PER_FAULT),
                cycle(injections),
                strict=False,
            ):
                self.until(lambda ended=ended: sum(job.state not in jobs.ACTIVE for job in self.rows(Job)) >= ended)
                time.sleep(self.chooser.random())
                self.tally[inject.__name__.replace("_", " ")] += inject() is not False
            self.until(lambda: self.is_idle() and all(one.state != "approved" for one in self.rows(Proposal)))
            self.settle_unknown_outcomes()
            return self.judge()

    def settle_unknown_outcomes(self):
        """After a 500 the bot looks for a quarter of an hour, then asks a person. This skips the waits, and answers."""
        self.hub.chaos = lambda route: None
        time.sleep(self.hub.hang_seconds)

        def is_settled():
            waiting = [one for one in self.rows(Proposal) if one.state in ("approved", "sending", "unconfirmed")]
            with self.registry.store.write() as session:
                is_lost = (Proposal.state == "sending") & (Proposal.attempts > 0)
                session.execute(
                    update(Proposal).where(is_lost).values(due_at=now(), sent_at=now() - proposals.LOOK_FOR)
                )
            for proposal in waiting:
                if proposal.state == "unconfirmed":
                    self.tally["asked a person"] += 1
                    self.tally["asked needlessly"] += bool(self.hub.repos[proposal.model.key].pull_requests)
                    proposals.approve(self.registry, proposal.id, "run")
            return not waiting

        self.until(is_settled)

    def judge(self):
        sent = {key: [one for one in self.hub.repos[key].pull_requests if one.author == "bot"] for key in self.kinds}
        verdicts = {row.revision.model.key: row.verdict for row in self.rows(Verification)}
        states = {row.model.key: row.state for row in self.rows(Proposal)}
        wanted = [key for key, kind in self.kinds.items() if kind == "wanted"]
        expected = {
            key: ("not_chat", "inconclusive") if kind == "base" else ("verified",) for key, kind in self.kinds.items()
        }
        faults = {
            "jobs lost": len(self.kinds) - sum(job.state == "done" for job in self.rows(Job)),
            "jobs doubled": len(self.rows(Verification)) - len(verdicts),
            "wrong verdicts": sum(verdict not in expected[key] for key, verdict in verdicts.items()),
            "pull requests doubled": sum(len(found) > 1 for found in sent.values()),
            "pull requests forbidden": sum(bool(found) and key not in wanted for key, found in sent.items()),
            "pull requests missing": sum(not sent[key] or states.get(key) != "open" for key in wanted),
            "tokens in the log": self.log().count(BOT_TOKEN),
        }
        facts = {"jobs": len(self.kinds), "attempts": sum(job.attempts for job in self.rows(Job))}
        return faults, facts | {"pull requests": sum(map(len, sent.values()))} | dict(sorted(self.tally.items()))

    @contextmanager
    def cleaning_up(self):
        try:
            yield
        finally:
            self.hub.chaos = lambda route: None
            for process in filter(None, self.workers.values()):
                process.kill()
                process.wait()
            self.redis.close()
            self.hub.close()
            self.registry.store.engine.dispose()
