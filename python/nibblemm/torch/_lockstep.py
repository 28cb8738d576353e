"""Running a model on many samples at once, a block at a time, whatever its forward does.

Each sample's call has a thread, which stops at the door of each block and is handed that block's
output. Only one thread runs at a time: they are coroutines, and run only the code between blocks.
"""

import contextlib
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

_MOST_THREADS = 512


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Abandoned(BaseException):
    """Ends a call whose rest is not needed."""


def _callers_modes() -> Iterator[contextlib.AbstractContextManager[Any]]:
    """Each thread has its own."""
    for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
        yield torch.autocast(kind, torch.get_autocast_dtype(kind))
    if torch.cuda.is_initialized():
        yield torch.cuda.device(torch.cuda.current_device())
        yield torch.cuda.stream(torch.cuda.current_stream())


class Run(threading.Thread):
    """One sample's call of the model."""

    block: str | None = None
    """Where it waits; None once it has ended."""
    arguments: Arguments
    cpu_threads: int | None = None

    def __init__(self, work: Callable[[], Any], sample: int = 0, is_dense: bool = False) -> None:
        super().__init__(daemon=True)
        self._work, self.sample, self.is_dense = work, sample, is_dense
        self._go, self._stopped = threading.Semaphore(0), threading.Semaphore(0)
        self._answer: Any = None
        self._failure: BaseException | None = None
        self._modes = list(_callers_modes())

    def run(self) -> None:
        try:
            self._await_answer()
            if self.cpu_threads and self.cpu_threads < torch.get_num_threads():
                torch.set_num_threads(self.cpu_threads)
            with torch.no_grad(), contextlib.ExitStack() as modes:
                for mode in self._modes:
                    modes.enter_context(mode)
                self._work()
        except _Abandoned:
            pass
        except BaseException as failure:
            self._failure = failure
        self.block = None
        self._stopped.release()

    def _await_answer(self) -> Any:
        self._go.acquire()
        answer, self._answer = self._answer, None
        if answer is _Abandoned:
            raise _Abandoned
        return answer

    def wait_at(self, block: str, arguments: Arguments) -> Any:
        self.block, self.arguments = block, arguments
        self._stopped.release()
        return self._await_answer()

    def resume(self, answer: Any = None) -> None:
        """Returns once the call has reached another block, or its end."""
        self._answer, self.arguments = answer, Arguments((), {})
        self._go.release()
        self._stopped.acquire()
        if self._failure:
            raise self._failure


def _stop_at(name: str, block: nn.Module) -> Callable[[], None]:
    """Returns what gives the block its own forward back."""
    forward, was_patched = block.forward, "forward" in vars(block)

    def wait(*args: Any, **kwargs: Any) -> Any:
        run = threading.current_thread()
        if isinstance(run, Run):
            return run.wait_at(name, Arguments(args, kwargs))
        return forward(*args, **kwargs)

    def restore() -> None:
        del vars(block)["forward"]
        if was_patched:
            vars(block)["forward"] = forward

    vars(block)["forward"] = wait
    return restore


def _start(run: Run, cpu_threads: int) -> None:
    """A run keeps its own team of OpenMP threads. Limiting that changes torch's default too."""
    own, run.cpu_threads = torch.get_num_threads(), cpu_threads
    run.start()
    try:
        run.resume()
    finally:
        if cpu_threads < own:
            torch.set_num_threads(own)


def in_lockstep(
    model: nn.Module, blocks: Iterable[str], runs: list[Run]
) -> Generator[tuple[str, list[Run]], None, None]:
    """Yields each block that is reached, once, with the runs that wait at it. The caller resumes
    them, except after the last block. Where runs part ways, the order of `blocks` decides."""
    doors = {name: _stop_at(name, model.get_submodule(name)) for name in blocks}
    try:
        for run in runs:
            _start(run, max(_MOST_THREADS // len(runs), 1))
        while waiting := {run.block for run in runs} & doors.keys():
            name = next(name for name in doors if name in waiting)
            doors.pop(name)()
            yield name, [run for run in runs if run.block == name]
    finally:
        for restore in doors.values():
            restore()
        for run in filter(Run.is_alive, runs):
            run._answer = _Abandoned
            run._go.release()
            run.join()
