"""Named implementations of an extension point, and the files that those of a user came from."""

import hashlib
import linecache
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from mcua_jax.errors import UserError

_PACKAGE = Path(__file__).parent


class Plugin(NamedTuple):
    """A part from outside the package, and the text of the file that registered it, as a digest."""

    part: object
    file: str
    digest: str


PLUGINS: dict[tuple[str, str], Plugin] = {}  # by kind and name
_BUILT_IN: dict[tuple[str, str], object] = {}


class Registry[T](dict[str, T]):
    """A dictionary that fills through a decorator and explains a missing name.

    `on_change` is called when a name comes to stand for another part, as when a notebook's cell runs again.
    """

    def __init__(self, kind: str, on_change: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self.kind = kind
        self.on_change = on_change

    def register(self, name: str) -> Callable[[T], T]:
        def add(implementation: T) -> T:
            self[name] = implementation
            return implementation

        return add

    def __setitem__(self, name: str, part: T) -> None:
        super().__setitem__(name, part)
        key = self.kind, name
        earlier = PLUGINS[key].part if key in PLUGINS else _BUILT_IN.get(key)
        if earlier is part:
            return
        if earlier is not None:
            self.on_change()
        file = _calling_file()
        if _BUILT_IN.get(key) is part or Path(file).is_relative_to(_PACKAGE):
            _BUILT_IN[key] = part
            PLUGINS.pop(key, None)
            return
        # `linecache` also knows the text of a notebook's cells.
        linecache.checkcache(file)
        text = "".join(linecache.getlines(file))
        PLUGINS[key] = Plugin(part, file, hashlib.sha256(text.encode()).hexdigest()[:16])

    def update(self, *parts: Any, **named_parts: T) -> None:  # type: ignore[override]
        for name, part in dict(*parts, **named_parts).items():
            self[name] = part

    def __missing__(self, name: str) -> T:
        raise UserError(
            f"There is no {self.kind} named {name!r}. Choose from {', '.join(self)}, "
            "or pass the file that registers it as --plugin (in Python, import it first)."
        )


def _calling_file() -> str:
    frames = (frame for frame, _ in traceback.walk_stack(None))
    callers = (frame for frame in frames if frame.f_globals.get("__name__") != __name__)
    return next(callers).f_code.co_filename
