"""The `dataset` section of a job's config. conf/dataset/default.yaml has its defaults, and says what each key means."""

from typing import Self

from pydantic import field_validator, model_validator

from recipes.errors import RecipeError
from recipes.settings import Count, Name, Section


class Columns(Section):
    """The data's own names for its columns. `None` looks for the usual ones."""

    prompt: Name | None = None
    completion: Name | None = None
    messages: Name | None = None
    text: Name | None = None


class DatasetConfig(Section):
    path: Name | None
    name: Name | None
    subset: Name | None
    split: Name
    columns: Columns
    held_out: Count
    held_out_path: Name | None
    encoding: Name | None
    chat_template: Name | None

    @field_validator("encoding")
    @classmethod
    def _is_known_to_python(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8")
        except (LookupError, ValueError):
            raise ValueError(
                f"is {encoding!r}. Use a name that Python knows, such as cp1250 or shift_jis."
            ) from None
        return encoding

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.path is not None and self.name is not None:
            raise RecipeError("dataset.path and dataset.name are both set. Give a file or a hub dataset.")
        return self

    @property
    def is_demo(self) -> bool:
        return self.path is None and self.name is None
