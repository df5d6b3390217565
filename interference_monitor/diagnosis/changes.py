"""A change to an SB3 script, as code to paste."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Change:
    """`str` gives the code. In it, `...` stands for the arguments that stay as they are."""

    algorithm: str
    imports: tuple[str, ...] = ()
    lines: tuple[str, ...] = ()
    """They come before the model is made. `env` is one environment, and `vec_env` all of them."""
    arguments: dict[str, str] = field(default_factory=dict)
    """Of the model's constructor, each as code."""
    learn: dict[str, str] = field(default_factory=dict)
    """Arguments of `learn`."""

    def __or__(self, other: "Change") -> "Change":
        """Both. Where they differ on an argument, this one holds."""
        return Change(
            self.algorithm,
            tuple(dict.fromkeys(self.imports + other.imports)),
            tuple(dict.fromkeys(self.lines + other.lines)),
            self.arguments | other.arguments | self.arguments,
            self.learn | other.learn | self.learn,
        )

    def __str__(self) -> str:
        calls = {f"model = {self.algorithm}": self.arguments, "model.learn": self.learn}
        edits = [
            f"{call}(..., {', '.join(f'{name}={code}' for name, code in arguments.items())})"
            for call, arguments in calls.items()
            if arguments
        ]
        return "\n".join([*self.imports, *self.lines, *edits])
