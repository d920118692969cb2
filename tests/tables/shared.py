"""Schemas and scripted replies that several tests of tables use."""

import math
from typing import Literal

import pydantic

from tests.http_server import answer, error


class Place(pydantic.BaseModel):
    city: str


class Book(pydantic.BaseModel):
    title: str
    first_year: int | None = pydantic.Field(None, alias="year")
    place: Place | None = None
    tags: list[Literal["old", "new"]] = []
    owners: list[Place] = []
    anything: int | str = 0


BOOK = {
    "title": "Salt",
    "year": 1999,
    "place": {"city": "Lima"},
    "tags": ["old"],
    "owners": [{"city": "Rome"}],
}


def schema_of(**fields):
    return {"type": "object", "properties": fields}


def sure_unless_hard(request):
    """The small model is unsure of a hard row. No model takes a bad one."""
    if "bad" in request.prompt or (request.body["model"] == "large" and "odd" in request.prompt):
        return error(400)
    is_unsure = request.body["model"] == "small" and "hard" in request.prompt
    text, logprob = ("no", math.log(0.6)) if is_unsure else ("yes", math.log(0.99))
    token = {"token": text, "logprob": logprob, "bytes": list(text.encode()), "top_logprobs": []}
    return answer(request, text, logprobs={"content": [token]})
