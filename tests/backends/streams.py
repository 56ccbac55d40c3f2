"""Finds missing waits between a GPU's streams, on a CPU.

FSDP takes its streams from `torch.cpu`, so it is given ones that keep vector clocks. All work still runs in order,
but each read and write of memory is noted with its stream. Two faults are reported:

- two streams touch the same bytes, one of them writes, and neither has waited for the other;
- memory is freed, and its own stream allocates again, while another stream may still be using it.

As in NCCL, an asynchronous collective has a stream of its own, which is joined by waiting for its work or future.
"""

import traceback
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import _flat_param, _runtime_utils
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

import precisionwrap
from precisionwrap.internals import torch_private

LIBRARY = str(Path(precisionwrap.__file__).parent)
COLLECTIVES = ("all_reduce", "all_to_all_single", "all_to_all", "all_gather", "reduce_scatter", "broadcast")
COLLECTIVES += (
    "all_gather_into_tensor",
    "all_gather_single",
    "reduce_scatter_tensor",
    "reduce_scatter_single",
)
READS_NO_VALUES = ("empty", "_like", "new_")  # parts of operations' names

_current = []  # the innermost stream is last


class Stream:
    def __init__(self, *_, **__):
        self.clock = Counter()  # for each stream, how many of its operations come before this one's next
        self.freed = []  # memory that this stream's next allocation may be given

    def wait_stream(self, other):
        self.clock |= other.clock

    wait_event = wait_stream

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event


class Event:
    def __init__(self, *_, **__):
        self.clock = Counter()

    def record(self, stream=None):
        self.clock = (stream or current_stream()).clock.copy()

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def synchronize(self):
        """The host's waits are not counted: no result should depend on one."""

    def query(self):
        return True


def current_stream(*_):
    return _current[-1]


@contextmanager
def use(stream):
    _current.append(stream or current_stream())
    try:
        yield stream
    finally:
        _current.pop()


def branch(source):
    stream = Stream()
    stream.wait_stream(source)
    return use(stream)


class Future(torch.futures.Future):
    """Complete at once, like NCCL's. Only the stream that waits for it is ordered after its work."""

    def __init__(self, value, stream):
        super().__init__()
        self.set_result(value)
        self.stream = stream

    def wait(self):
        current_stream().wait_stream(self.stream)
        return self.value()

    def then(self, callback):
        with branch(self.stream) as stream:
            return Future(callback(self), stream)


class Work:
    def __init__(self, tensors, stream):
        self.tensors, self.stream = tensors, stream

    def wait(self, *_):
        current_stream().wait_stream(self.stream)
        return True

    def get_future(self):
        return Future(self.tensors[:1], self.stream)


class Access(NamedTuple):
    stream: Stream
    writes: bool
    start: int
    stop: int


class Memory:
    """One allocation, and the latest tick and description of each access to it."""

    def __init__(self, owner):
        self.owner, self.accesses, self.recorded = owner, {}, set()


class Races(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.compute = Stream()
        self.found, self.streams = set(), set()
        self._memory = {}  # by the id of a living storage

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back with the local tensors
        kwargs, schema = kwargs or {}, func._schema
        given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
        is_collective = func.namespace == "c10d"
        with ExitStack() as stack:
            if is_collective and given.get("async_op", True) and torch_private.in_backward():
                _join_when_backward_ends(stack.enter_context(branch(current_stream())))  # DDP's own, from C++
            inputs = {id(self._memory_of(tensor.untyped_storage())) for tensor in _tensors([*given.values()])}
            result = func(*args, **kwargs)
            fresh = [
                t for t in _tensors(result) if id(self._memory.get(id(t.untyped_storage()))) not in inputs
            ]
            for tensor in fresh:
                self._allocate(tensor.untyped_storage())
            if func.is_view:
                return result
            if not any(part in func.__name__ for part in READS_NO_VALUES):
                for place, argument in enumerate(schema.arguments):
                    writes = (
                        argument.alias_info.is_write if argument.alias_info else is_collective and not place
                    )
                    self.touch(given.get(argument.name), writes, func)
            if "empty" not in func.__name__:
                self.touch(fresh, True, func)
        return result

    def touch(self, tensors, writes, operation):
        stream = current_stream()
        for tensor in _tensors(tensors):
            self.streams.add(stream)
            stream.clock[stream] += 1
            span = 1 + sum(
                (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
            )
            start = tensor.storage_offset() * tensor.itemsize
            new, what = Access(stream, writes, start, start + span * tensor.itemsize), _describe(operation)
            accesses = self._memory_of(tensor.untyped_storage()).accesses
            for old, (tick, earlier) in accesses.items():
                overlaps = new.start < old.stop and old.start < new.stop
                if overlaps and (old.writes or writes) and stream.clock[old.stream] < tick:
                    self.found.add(f"{what} does not wait for {earlier}")
            accesses[new] = stream.clock[stream], what

    def record_stream(self, tensor, stream):
        self._memory_of(tensor.untyped_storage()).recorded.add(stream)

    def resize(self, storage, size, real=torch.UntypedStorage.resize_):
        """How FSDP frees a gathered weight, and allocates it again."""
        self._memory_of(storage)
        if size != storage.nbytes():
            self._free(id(storage))
            self._allocate(storage, is_empty=not size)
        return real(storage, size)

    def _memory_of(self, storage):
        if id(storage) not in self._memory:
            self._memory[id(storage)] = Memory(current_stream())
            weakref.finalize(storage, self._free, id(storage))
        return self._memory[id(storage)]

    def _allocate(self, storage, is_empty=False):
        stream = self._memory_of(storage).owner = current_stream()
        while stream.freed and not is_empty:
            memory = stream.freed.pop()
            for old, (tick, earlier) in memory.accesses.items():
                if old.stream not in memory.recorded and stream.clock[old.stream] < tick:
                    self.found.add(f"memory is freed and reused without waiting for {earlier}")

    def _free(self, key):
        if memory := self._memory.pop(key, None):
            memory.owner.freed.append(memory)


def _tensors(tree):
    if isinstance(tree, torch.Tensor):
        return [tree] if tree.numel() else []
    return [tensor for item in tree for tensor in _tensors(item)] if isinstance(tree, list | tuple) else []


def _describe(operation):
    for frame, line in traceback.walk_stack(None):
        if frame.f_code.co_filename.startswith(LIBRARY):
            return f"{operation} under precisionwrap{frame.f_code.co_filename.removeprefix(LIBRARY)}:{line}"
    return str(operation)


def _join_when_backward_ends(stream):
    torch.autograd.Variable._execution_engine.queue_callback(lambda: current_stream().wait_stream(stream))


def _collective(real, *args, async_op=False, **kwargs):
    if not async_op:
        return real(*args, **kwargs)
    with branch(current_stream()) as stream:
        real(*args, **kwargs)
    return Work(_tensors([*args, *kwargs.values()]), stream)


def _register_comm_hook(real, reducer, state, hook):
    """DDP waits for each bucket's future in C++, at the end of backward."""

    def followed(state, bucket):
        future = hook(state, bucket)
        if isinstance(future, Future):
            _join_when_backward_ends(future.stream)
        return future

    real(reducer, state, followed)


@contextmanager
def simulated_streams():
    """Wrap a model inside this, and then run what is to be checked inside the `Races` that this gives."""
    races, tolist = Races(), torch.Tensor.tolist
    stand_ins = [
        (torch.cpu, "Stream", Stream),
        (torch.cpu, "Event", Event),
        (torch.cpu, "stream", use),
        (torch.cpu, "current_stream", current_stream),
        (torch.accelerator, "current_stream", current_stream),
        (torch.UntypedStorage, "resize_", lambda storage, size: races.resize(storage, size)),
        (torch.Tensor, "record_stream", lambda tensor, stream: races.record_stream(tensor, stream)),
        (torch.Tensor, "tolist", lambda tensor: races.touch(tensor, False, "tolist") or tolist(tensor)),
        (_flat_param, "_no_dispatch_record_stream", races.record_stream),
        (_runtime_utils, "_no_dispatch_record_stream", races.record_stream),
        (dist, "_register_comm_hook", partial(_register_comm_hook, dist._register_comm_hook)),
        *(
            (dist, name, partial(_collective, getattr(dist, name)))
            for name in COLLECTIVES
            if hasattr(dist, name)
        ),
    ]
    with ExitStack() as stack:
        for owner, name, stand_in in stand_ins:
            stack.enter_context(mock.patch.object(owner, name, stand_in))
        stack.enter_context(use(races.compute))
        yield races
