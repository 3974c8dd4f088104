"""The options for starting from a stored run."""

from collections.abc import Iterator

from pydantic import Field, field_validator

from worldmodel.config.options.section import Section, Whole


def is_within(part: str, wholes: list[str]) -> bool:
    return any(f"{part}.".startswith(f"{whole}.") for whole in wholes)


class InitFromOptions(Section):
    """Off unless given. Each run starts from the stored run with its own number."""

    run: str = Field(description="A run folder.")
    parts: list[str] = Field(["model"], description="`model`, `learner`, or pieces of them, such as `model.encoder`.")
    freeze: list[str] = Field([], description="Those of the parts, or pieces of them, that are never changed.")
    variant: str | None = Field(None, description="Which of the stored variants, if there are several.")
    point: Whole | None = Field(None, ge=0, description="Which point of the stored sweep, counted from 0.")

    @field_validator("parts", "freeze", mode="before")
    @classmethod
    def _as_typed(cls, names: object) -> object:
        names = [names] if isinstance(names, str) else names
        return [x.strip().lower() if isinstance(x, str) else x for x in names] if isinstance(names, list) else names

    def conflicts(self) -> Iterator[tuple[str, str]]:
        if not self.parts:
            yield "parts", "must name at least one part"
        for part in self.freeze:
            if not is_within(part, ["model", "learner"]):
                yield "freeze", f"takes `model`, `learner` or pieces of them, not {part}"
            elif not is_within(part, self.parts):
                yield "freeze", f"{part} is not among the parts that are loaded ({', '.join(self.parts)})"
