"""Tokens and the audit trail."""

from flask import Blueprint

from chatplate import schemas
from chatplate.services import audit, tokens
from chatplate.web.api.spec import PageQuery, endpoint
from chatplate.web.context import authorize, registry, session

routes = Blueprint("admin", __name__)
TAG = "Administration"


@routes.post("/tokens")
@endpoint(TAG, "admin", HTTP_201=schemas.CreatedToken)
def create_token(json: schemas.NewToken) -> tuple[schemas.CreatedToken, int]:
    """Make a token. Only its hash is stored. Needs the admin scope."""
    with registry().store.write() as writing:
        row, token = tokens.create(writing, json.name, json.scope, authorize("admin").actor)
    return schemas.CreatedToken(**dict(schemas.Token.model_validate(row)), token=token), 201


@routes.get("/tokens")
@endpoint(TAG, "admin", HTTP_200=schemas.TokenList)
def list_tokens(query: PageQuery) -> schemas.TokenList:
    """All tokens, without their secrets. Needs the admin scope."""
    return schemas.TokenList.model_validate(tokens.listed(session(), query.cursor))


@routes.delete("/tokens/<int:token_id>")
@endpoint(TAG, "admin", HTTP_200=schemas.Token)
def revoke_token(token_id: int) -> schemas.Token:
    """Revoke a token, at once and for good. Needs the admin scope."""
    with registry().store.write() as writing:
        return schemas.Token.model_validate(tokens.revoke(writing, token_id, authorize("admin").actor))


@routes.get("/events")
@endpoint(TAG, "admin", HTTP_200=schemas.EventList)
def list_events(query: PageQuery) -> schemas.EventList:
    """The audit trail of writes, newest first. Needs the admin scope."""
    return schemas.EventList.model_validate(audit.newest(session(), query.cursor))
