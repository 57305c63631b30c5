"""The bot's controls, and the Hub's webhook."""

import hmac

from flask import Blueprint, request
from pydantic import BaseModel, Field

from chatplate import schemas
from chatplate.errors import ForbiddenError, NotFoundError
from chatplate.hub.ids import is_hub_id
from chatplate.services import bot_controls, scans
from chatplate.web.api.spec import PageQuery, endpoint
from chatplate.web.context import authorize, registry, session, signed_in

routes = Blueprint("bot", __name__)
TAG = "Pull requests"


class TargetQuery(BaseModel):
    target: schemas.Line


class HubEventKind(BaseModel):
    scope: str


class HubRepository(BaseModel):
    name: str
    type: str


class HubRef(BaseModel):
    ref: str


class HubEvent(BaseModel):
    event: HubEventKind
    repo: HubRepository
    updated_refs: list[HubRef] | None = Field(default=None, alias="updatedRefs")

    @property
    def may_change_default_branch(self) -> bool:
        """Opening a pull request also counts as a change of content."""
        is_elsewhere = self.updated_refs and all(one.ref != "refs/heads/main" for one in self.updated_refs)
        return self.event.scope.partition(".")[0] == "repo" and not is_elsewhere


class Received(BaseModel):
    taken: bool = Field(description="False for an event that is not about a model.")


@routes.get("/bot")
@endpoint(TAG, None, HTTP_200=schemas.BotStatus)
def status() -> schemas.BotStatus:
    """The bot's mode, whether it is paused, and its caps."""
    return bot_controls.status(session(), registry().settings, signed_in=signed_in())


@routes.put("/bot")
@endpoint(TAG, "admin", HTTP_200=schemas.BotStatus)
def switch(json: schemas.BotSwitch) -> schemas.BotStatus:
    """Pause or resume all writes to the Hub. Needs the admin scope."""
    with registry().store.write() as writing:
        bot_controls.set_paused(writing, json.paused, authorize("admin").actor)
        return bot_controls.status(writing, registry().settings)


@routes.get("/opt-outs")
@endpoint(TAG, "read", HTTP_200=schemas.OptOutList)
def list_opt_outs(query: PageQuery) -> schemas.OptOutList:
    """The owners and repositories that get no pull requests, newest first."""
    return schemas.OptOutList.model_validate(bot_controls.opt_outs(session(), query.cursor))


@routes.post("/opt-outs")
@endpoint(TAG, "admin", HTTP_200=schemas.OptOut)
def opt_out(json: schemas.NewOptOut) -> schemas.OptOut:
    """Send no pull request to an owner, or to one repository. Needs the admin scope."""
    with registry().store.write() as writing:
        row = bot_controls.opt_out(writing, json.target, authorize("admin").actor, json.reason)
    return schemas.OptOut.model_validate(row)


@routes.delete("/opt-outs")
@endpoint(TAG, "admin", HTTP_204=None)
def opt_in(query: TargetQuery) -> tuple[str, int]:
    """Take an opt-out back. The proposals that it stopped go on. Needs the admin scope."""
    with registry().store.write() as writing:
        bot_controls.opt_in(writing, query.target, authorize("admin").actor, registry().settings.bot_mode)
    return "", 204


@routes.post("/webhooks/hub")
@endpoint(TAG, None, HTTP_202=Received)
def webhook(json: HubEvent) -> tuple[Received, int]:
    """Takes a Hub event as a hint to look at a repository. Send the secret as `X-Webhook-Secret`."""
    if not (secret := (registry().settings.webhook_secret or "").strip()):  # one from a file may end in a newline
        raise NotFoundError("This registry takes no webhooks. Set CHATPLATE_WEBHOOK_SECRET.")
    if not hmac.compare_digest(request.headers.get("X-Webhook-Secret", "").encode(), secret.encode()):
        raise ForbiddenError("The secret is wrong. Give the Hub's webhook the one in CHATPLATE_WEBHOOK_SECRET.")
    if taken := json.repo.type == "model" and is_hub_id(json.repo.name):
        with registry().store.write() as writing:
            scans.take_hint(writing, json.repo.name, has_new_commit=json.may_change_default_branch)
    return Received(taken=taken), 202
