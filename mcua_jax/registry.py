"""Named implementations of an extension point."""

from collections.abc import Callable
from typing import TypeVar

from mcua_jax.errors import UserError

T = TypeVar("T")


class Registry(dict[str, T]):
    """A dictionary that fills through a decorator and explains a missing name."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind

    def register(self, name: str) -> Callable[[T], T]:
        def add(implementation: T) -> T:
            self[name] = implementation
            return implementation

        return add

    def __missing__(self, name: str) -> T:
        raise UserError(
            f"There is no {self.kind} named {name!r}. Choose from {', '.join(self)}, "
            "or pass the file that registers it as --plugin (in Python, import it first)."
        )
