"""The API's requests and answers, from which `/openapi.json` is made."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictFloat, StrictInt

from featstore.operations.import_features import MOST_WIDTH
from featstore.operations.searcher import MOST_K
from featstore.service import limits

Name = Annotated[str, Field(min_length=1, max_length=400)]
Number = Annotated[int, Field(ge=0, lt=2**31)]
Filter = Annotated[
    str, Field(max_length=limits.FILTER_LENGTH, description="A filter, such as `lam == 0`.")
]
Names = Annotated[list[Name], Field(max_length=4)]
Token = Literal["cls", "patch_mean", "gram"]
Labels = dict[str, str | float | None]


class Asked(BaseModel):
    """A misspelt option is refused: ignoring it would answer another question."""

    model_config = ConfigDict(extra="forbid")


class Plane(Asked):
    model: Name | None = Field(None, description="May be left out if the store has one.")
    layer: Number | None = Field(None, description="Counted from 1.")
    token: Token | None = Field(None, description="By default `cls`.")
    final_norm: bool = False


class Page(Asked):
    where: Filter | None = None
    offset: Number = 0
    limit: int = Field(100, ge=1, le=limits.LABEL_ROWS)


class Download(Plane):
    format: Literal["npy", "arrow"] = "npy"


class Selection(Download):
    where: Filter | None = None
    offset: Number = 0
    limit: int | None = Field(None, ge=1, le=limits.FEATURE_ROWS)


class RowList(Download):
    rows: list[Annotated[StrictInt, Field(ge=0, lt=2**31)]] = Field(max_length=limits.FEATURE_ROWS)
    order: Name | None = Field(
        None, description="The model's `order` in `/api/store`; 409 if rows have moved since."
    )


class Search(Plane):
    probe: Name | None = Field(None, description="A saved probe; it decides the model and layer.")
    k: int = Field(10, ge=1, le=MOST_K)
    where: Filter | None = None
    approximate: bool = Field(False, description="A filtered search is exact even so.")


class RowSearch(Search):
    row: Number
    exclude_same: Names = []


class VectorSearch(Search):
    vector: list[StrictFloat] = Field(
        min_length=1, max_length=MOST_WIDTH, description="As extracted, before any norm or probe."
    )


class Evaluation(Plane):
    label: Name | None = Field(None, description="By default the probe's own.")
    probe: Name | None = None
    split: Name | None = None
    query: Filter | None = None
    gallery: Filter | None = None
    exclude_same: Names = []
    by: Name | None = None


class Problem(BaseModel):
    detail: str


class Row(BaseModel):
    row: int
    labels: Labels


class Rows(BaseModel):
    total: int = Field(description="The rows that pass the filter.")
    offset: int
    rows: list[Row]


class Value(BaseModel):
    value: str | float
    count: int


class Values(BaseModel):
    total: int = Field(description="The label's distinct values among the rows that pass.")
    offset: int
    values: list[Value]


class Neighbour(Row):
    score: float = Field(description="Cosine similarity.")
    held_out: bool | None = Field(description="Whether the probe is scored on it; null if raw.")


class Neighbours(BaseModel):
    model: str
    token: str
    layer: int
    final_norm: bool
    probe: str | None
    approximate: bool
    index_recall: float | None = Field(description="The approximate index's measured Recall@10.")
    n_gallery: int = Field(description="The rows that could have been returned.")
    query_held_out: bool | None = Field(description="Null unless a row is sought through a probe.")
    neighbours: list[Neighbour]


class Scores(BaseModel):
    scores: list[dict[str, Any]] = Field(description="As `featstore evaluate --json` prints them.")
    notices: list[str]


class Summary(BaseModel):
    """As `featstore info --json` prints it, with the service's limits."""

    model_config = ConfigDict(extra="allow")
    path: str
    n_rows: int
    labels: dict[str, dict[str, Any]]
    models: dict[str, dict[str, Any]]
    limits: dict[str, int]


def binary(*kinds: str) -> dict[str, Any]:
    """OpenAPI's description of a body of bytes."""
    return {"content": {kind: {"schema": {"type": "string", "format": "binary"}} for kind in kinds}}
