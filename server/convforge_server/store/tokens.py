"""Named tokens, each of one user. A token is 256 random bits, so one SHA-256 hides it for good."""

import hashlib
import secrets
import time
from collections.abc import Sequence

import sqlalchemy as sa

from convforge_server.errors import ConflictError, NotFoundError
from convforge_server.records import LOCAL_ADMIN, Caller
from convforge_server.store.database import Row, read_all, read_first, writing
from convforge_server.store.tables import tokens

TRUSTED_SECONDS = 1.0  # for which an API process may go on using what it has looked up

_HOLDER = sa.select(tokens.c.owner, tokens.c.admin).where(tokens.c.sha256 == sa.bindparam("sha256"))


class Tokens:
    def __init__(self, database: sa.Engine) -> None:
        self._database = database
        self.place = f"the database {database.url.database}"

    def create(self, name: str, holder: Caller) -> str:
        """Returns the secret, which is kept nowhere."""
        with writing(self._database, lock="tokens") as transaction:
            if transaction.scalar(sa.select(tokens.c.name).where(tokens.c.name == name)):
                raise ConflictError(
                    "token_exists",
                    f"There is a token named {name} already. Revoke it, or choose another name "
                    f"and add --user {holder.user}.",
                )
            return _insert(transaction, name, holder)

    def create_first(self) -> str | None:
        """An admin's token, unless there is any. Of servers that start together, one makes it."""
        with writing(self._database, lock="tokens") as transaction:
            if transaction.scalar(sa.select(tokens.c.name).limit(1)):
                return None
            return _insert(transaction, LOCAL_ADMIN.user, LOCAL_ADMIN)

    def revoke(self, name: str) -> None:
        """Returns once no API process accepts it."""
        with self._database.begin() as transaction:
            if not transaction.execute(sa.delete(tokens).where(tokens.c.name == name)).rowcount:
                raise NotFoundError("token_not_found", f"There is no token named {name}.")
        time.sleep(TRUSTED_SECONDS)

    def all(self) -> Sequence[Row]:
        return read_all(self._database, sa.select(tokens).order_by(tokens.c.owner, tokens.c.name))

    def holder(self, secret: str) -> Caller | None:
        row = read_first(self._database, _HOLDER, sha256=_hash(secret))
        return Caller(*row) if row else None


def _insert(transaction: sa.Connection, name: str, holder: Caller) -> str:
    secret = f"cf_{secrets.token_hex(32)}"
    token = {"name": name, "sha256": _hash(secret), "owner": holder.user, "admin": holder.admin}
    transaction.execute(sa.insert(tokens), token | {"created_at": time.time()})
    return secret


def _hash(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
