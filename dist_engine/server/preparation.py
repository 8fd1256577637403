"""Decides where a body is parsed, rendered and tokenized, so that a costly request delays no cheaper one.

    plain   threads of this process   requests that are known to be cheap
    quick   2 helper processes        all others at first, for a slice of CPU time that an ordinary one fits in
    slow    1 helper process          those that outlast their slice, from the start again
    large   1 helper process          the largest bodies, which can take a gigabyte each to tokenize

A helper has limits of time and memory, and stops working on a request that is cancelled. Each API process has all
four places. They all share one store of tokenized segments, so a conversation's turn finds its history anywhere.
"""

import asyncio
import ctypes
import gc
import io
import os
import pickle
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec

from dist_engine.engine.segment_store import SegmentStore
from dist_engine.engine.tokenizer import MAX_TEXT_BYTES, Tokenizer
from dist_engine.errors import EngineError
from dist_engine.media.parts import with_notes
from dist_engine.media.reader import ReadImages
from dist_engine.process_pool import ProcessPool, SliceEnded
from dist_engine.server.admission import check_size
from dist_engine.server.bodies import MAX_BODY_BYTES
from dist_engine.server.decoding import Json, read_object
from dist_engine.server.handlers import Caller, Handlers
from dist_engine.server.images import BodyWithImages, add_pixels, split_images, without_pixels
from dist_engine.server.plain import is_plain
from dist_engine.server.reply import Reply

# A method of `Handlers`.
Handler = Callable[[Handlers, Any], Reply | Json | list[Json]]

MAX_CPU_SECONDS = 30.0
_LARGE_BYTES = 2 << 20
_TRIM_BYTES = 1 << 20
_ANYONE = Caller()
_PLAIN_THREADS = 4
_QUICK_PROCESSES = 2
# An agent's 110,000 tokens, 0.4 MiB, take about 0.15 s if none of them is cached.
_SLICE_SECONDS = 0.5
_SLICE_SECONDS_PER_MIB = 1.5
# Tokenizing takes up to 300 bytes for each byte of text.
_MEMORY_PER_TEXT_BYTE = 512


class _Job(NamedTuple):
    handler: Handler
    data: bytearray
    caller: Caller
    images: ReadImages | None = None  # in the second round of a body with images


_Result = Reply | bytes | BodyWithImages


class Preparer:
    """Runs a route's handler on a body, in the thread or the helper process that suits its cost."""

    def __init__(self, handlers: Handlers, store_descriptor: int | None = None) -> None:
        """`store_descriptor` is from `share_segments`, if other processes prepare requests too. This closes it."""
        self._handlers = handlers
        self._tokenizer = handlers.input_processor.tokenizer
        max_text_bytes = self._tokenizer.max_text_bytes if self._tokenizer else MAX_TEXT_BYTES
        self._store_descriptor = share_segments(handlers) if store_descriptor is None else store_descriptor
        _attach_segments(handlers, store_descriptor)
        pickled_handlers = pickle.dumps(handlers)  # once, since pickling a tokenizer holds the GIL
        new_pool = partial(
            ProcessPool,
            "Preparing the request",
            memory_bytes=_MEMORY_PER_TEXT_BYTE * max_text_bytes,
            setup=partial(_set_up_helper, pickled_handlers, self._store_descriptor),
            descriptors=() if self._store_descriptor is None else (self._store_descriptor,),
        )
        self._threads = ThreadPoolExecutor(_PLAIN_THREADS, "plain-requests")
        self._quick = new_pool(max_processes=_QUICK_PROCESSES)
        self._slow = new_pool(max_processes=1)
        self._large = new_pool(max_processes=1)
        for _ in range(_QUICK_PROCESSES):  # a call starts a process, which takes a second or two
            self._quick.submit(_do_nothing, cpu_seconds=MAX_CPU_SECONDS)
        if handlers.input_processor.image_reader:
            handlers.input_processor.image_reader.warm_up()

    async def prepare(self, handler: Handler, data: bytearray, caller: Caller = _ANYONE) -> Reply | bytes:
        """Returns a reply whose requests are ready to run, or the JSON of a route that runs none.

        Cancelling this stops the work.
        """
        result = await self._run(_Job(handler, data, caller))
        images: ReadImages = {}
        if isinstance(result, BodyWithImages):
            images = await result.read(self._handlers.input_processor, caller.key_digest)
            result = await self._run(_Job(handler, result.data, caller, without_pixels(images)))
            assert not isinstance(result, BodyWithImages)
        if isinstance(result, Reply):
            if images:
                add_pixels(result, images)
            requests = await self._handlers.input_processor.add_grammar_async(result.requests)
            result.set_requests(requests)
        return result

    async def _run(self, job: _Job) -> _Result:
        if is_plain(job.data):
            return await asyncio.get_running_loop().run_in_executor(self._threads, _handle, self._handlers, job)
        pickled = await self._run_in_helper(job)
        return await asyncio.to_thread(_ResultUnpickler(pickled, self._tokenizer).load)

    async def _run_in_helper(self, job: _Job) -> bytes:
        def submit(pool: ProcessPool, slice_seconds: float | None = None) -> asyncio.Future[bytes]:
            call = pool.submit(_handle_in_helper, job, cpu_seconds=MAX_CPU_SECONDS, slice_seconds=slice_seconds)
            return asyncio.wrap_future(call)

        if len(job.data) > _LARGE_BYTES:
            return await submit(self._large)
        mebibytes = len(job.data) / 2**20
        with suppress(SliceEnded):
            return await submit(self._quick, slice_seconds=_SLICE_SECONDS + _SLICE_SECONDS_PER_MIB * mebibytes)
        return await submit(self._slow)

    def close(self) -> None:
        """End the helpers. Requests that wait for them fail."""
        for pool in (self._quick, self._slow, self._large):
            pool.close()
        if self._store_descriptor is not None:
            os.close(self._store_descriptor)
            self._store_descriptor = None


def _segment_store(handlers: Handlers) -> SegmentStore | None:
    tokenizer = handlers.input_processor.tokenizer
    return tokenizer.segment_cache.store if tokenizer and tokenizer.segment_cache else None


def share_segments(handlers: Handlers) -> int | None:
    """Move the store of tokenized segments to shared memory. Returns its descriptor, or None if there is none."""
    store = _segment_store(handlers)
    return store.share() if store else None


def _attach_segments(handlers: Handlers, store_descriptor: int | None) -> None:
    store = _segment_store(handlers)
    if store and store_descriptor is not None:
        store.attach(store_descriptor)


def _handle(handlers: Handlers, job: _Job) -> _Result:
    handlers = handlers.for_caller(job.caller)
    content = read_object(job.data)
    if job.images:
        handlers = handlers.with_images(job.images)
        content = with_notes(content, job.images)
    else:
        with_images = split_images(content, handlers.input_processor)
        if with_images:
            return with_images
        check_size(len(job.data), MAX_BODY_BYTES)
    result = job.handler(handlers, content)
    return result if isinstance(result, Reply) else msgspec.json.encode(result)


# What runs in a helper.


def _set_up_helper(pickled_handlers: bytes, store_descriptor: int | None) -> Handlers:
    """Unpickle the handlers. Also compile and probe the chat template, so that no request's slice pays for that."""
    handlers: Handlers = pickle.loads(pickled_handlers)
    _attach_segments(handlers, store_descriptor)
    messages = [{"role": "user", "content": "Hello"}]
    tool = {"type": "function", "function": {"name": "greet", "description": "Greets.", "parameters": {}}}
    for tools in (None, [tool]):
        with suppress(EngineError):  # the model may have no template
            handlers.tokenize({"messages": messages, "tools": tools})
    gc.freeze()
    return handlers


def _do_nothing(handlers: Handlers) -> None:
    pass


def _handle_in_helper(handlers: Handlers, job: _Job) -> bytes:
    file = io.BytesIO()
    try:
        _ResultPickler(file, pickle.HIGHEST_PROTOCOL).dump(_handle(handlers, job))
    finally:
        if len(job.data) > _TRIM_BYTES:  # or the idle helper would keep the memory that tokenizing has freed
            ctypes.CDLL(None).malloc_trim(0)
    return file.getvalue()


# A reply refers to the tokenizer. That does not travel with it, since each process has its own.


class _ResultPickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> str | None:
        return "tokenizer" if isinstance(value, Tokenizer) else None


class _YieldingFile(io.BytesIO):
    """A file that lets other threads run at each 64 KiB frame of a pickle, since its `read` is Python code."""

    def read(self, size: int | None = -1) -> bytes:
        return super().read(size)


class _ResultUnpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, tokenizer: Tokenizer | None) -> None:
        super().__init__(_YieldingFile(pickled))
        self._tokenizer = tokenizer

    def persistent_load(self, name: str) -> Tokenizer | None:
        return self._tokenizer
