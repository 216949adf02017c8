"""What a group of keys is made of: the base class, and the types of values with the words that describe them."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field


@dataclass(frozen=True)
class Expects:
    """What a key takes, in the words of a refusal and of `launch keys`."""

    text: str


Text = Annotated[str, Field(min_length=1), Expects("text")]
Count = Annotated[int, Field(ge=1, le=10**12), Expects("a whole number, 1 or more")]
Index = Annotated[int, Field(ge=0, lt=2**32), Expects("a whole number, 0 or more")]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), Expects("a number above 0")]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), Expects("a number, 0 or more")]
Share = Annotated[float, Field(ge=0, lt=1), Expects("a number from 0 to below 1")]


class Section(BaseModel):
    """A group of keys. Each field is a key, and its docstring is what `launch keys` shows."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, use_attribute_docstrings=True, defer_build=True)
