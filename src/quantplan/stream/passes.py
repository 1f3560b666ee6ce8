"""A forward pass that can be stopped at any module and continued later."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from greenlet import getcurrent, greenlet
from torch import Tensor


def tensors(value: Any) -> Iterator[Tensor]:
    """Every tensor in nested tuples, lists and mappings, in order, and each only once."""
    waiting, visited = [value], {}
    while waiting:
        if id(value := waiting.pop()) in visited:
            continue
        visited[id(value)] = value  # kept, so that no other object can take its id
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, Mapping | tuple | list):
            waiting += reversed(list(value.values() if isinstance(value, Mapping) else value))


class Stop(NamedTuple):
    """The call that a pass is about to make."""

    module: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def input(self) -> Tensor:
        return next(v for v in (*self.args, *self.kwargs.values()) if isinstance(v, Tensor))


class Pass(greenlet):
    """One batch's trip through the model, on a stack of its own."""

    def __init__(self, work: Callable[[], Any], batch: int, original: bool = False) -> None:
        super().__init__(lambda _: work())
        self.batch = batch
        self.original = original  # whether it sees the original weights or the quantized ones
        self.stop: Stop | None = None
        self.seen: dict[str, Tensor] = {}  # inputs noted on the way, by module

    def step(self, reply: Any = None) -> Any:
        """Run to the next stop. At the end there is none, and the work's result is returned."""
        self.stop = None
        return self.switch(reply)

    def at(self, module: str) -> bool:
        return self.stop is not None and self.stop.module == module


def current() -> Pass | None:
    """The pass that is running; None when the scheduler itself calls a module."""
    running = getcurrent()
    return running if isinstance(running, Pass) else None


def pause(module: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Hand control to the scheduler, and return its reply."""
    running = current()
    if running is None or running.parent is None:
        return None
    running.stop = Stop(module, args, kwargs)
    return running.parent.switch()
