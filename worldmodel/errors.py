"""The one error that users are meant to see."""


class InputError(ValueError):
    """A bad config, flag or file. Each problem is a sentence that names its cause."""

    def __init__(self, *problems: str) -> None:
        self.problems = tuple(dict.fromkeys(problems))
        listed = "".join(f"\n  {problem}" for problem in self.problems[:30])
        super().__init__(problems[0] if len(self.problems) == 1 else f"{len(self.problems)} problems:{listed}")


def brief(value: object) -> str:
    """A value as it is quoted in a message."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
