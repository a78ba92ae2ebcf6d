"""Types that the API's requests share."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from raytrain.errors import Forbidden
from raytrain.server.callers import Caller
from raytrain.spec.values import Name

UserName = Name
Position = Annotated[int, Field(ge=0, lt=2**63)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


HubToken = Annotated[str, Field(pattern=r"^[!-~]{1,1000}$"), BeforeValidator(lambda text: str(text).strip())]


class Owned(Body):
    owner: UserName | None = None  # only an admin may name another

    def owner_for(self, caller: Caller) -> str:
        if not caller.owns(owner := self.owner or caller.name or "anonymous"):
            raise Forbidden(f"you are {caller.name}: only admins may submit for another user")
        return owner
