"""Loads and calls users' functions, and keeps them with the rows of held caches that they have made."""

import contextlib
import functools
import inspect
import io
import linecache
import os
import pickle
import random
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.protocol.arrays import Floats, array_of, input_for
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.interventions import EditSpec, HookCode
from exo_jupyter.protocol.messages.step import Begin, CacheOperation, Fork, Free, RewindSequence
from exo_jupyter.protocol.model_spec import PAIR_SITES
from exo_jupyter.rank.interventions.editor import HookCall, Positions
from exo_jupyter.rank.runtime.confinement import network_remedy

FetchHooks = Callable[[int], Sequence[HookCode]]  # a request's, from the Manager

HOOK_CHUNK = 512  # tokens of a prompt in one call. It is fixed, since a hook may mix its rows
_MAX_KEPT_BYTES = 2**28  # of what one request's hooks were given and returned
_MAX_READ_BYTES = 10**9  # of what a Read returns from one call
_ROUNDING, _ROUNDING_16_BITS = 1e-4, 3e-2  # relative to the length of a row
_REMEDY = "To predict the next token, extend the cache first. For attention, use model.trace()."
_SEED_RANDOM = random.Random.seed
_new_seeds = random.Random()  # for each `random.Random()` that a hook makes
os.register_at_fork(after_in_child=lambda: _SEED_RANDOM(_new_seeds))


class _Call(NamedTuple):
    positions: Positions
    given: Floats
    returned: Floats


class _HookKey(NamedTuple):
    kept_at: int
    hook: int
    layer: int


class UserHook:
    """One request's copy of a function. It keeps its newest calls, up to `room` bytes, for rereads."""

    def __init__(self, code: HookCode, edit: EditSpec, rank: int, room: int) -> None:
        self._name = f"The {edit.kind} at layer {edit.layer}, on rank {rank},"
        self._edit = edit
        if code.python != sys.version_info[:2]:
            theirs, ours = ("{}.{}".format(*version) for version in (code.python, sys.version_info))
            raise RequestError(
                f"{self._name} was made by Python {theirs}, but that rank runs Python {ours}. "
                "Use the same version for both, or use edits and captures that need no function."
            )
        try:
            self._function, self._modules, self._generators = _Unpickler(code).load_all()
        except Exception as error:
            raise RequestError(
                f"{self._name} cannot be loaded: {type(error).__name__}: {error}. "
                "Whatever it imports must be installed on that rank's host."
            ) from None
        _restore_source(self._function, code)
        self._extras = [name for name in ("positions", "layer") if _has_parameter(self._function, name)]
        self._entropy = code.seed, edit.layer, int.from_bytes(edit.site.encode())
        self._room = room if edit.kind == "Hook" and edit.site != "scores" else 0
        self._row_shape: tuple[int, ...] | None = None  # of what a Read has returned
        self._calls: deque[_Call] = deque()
        self._kept_bytes = 0

    def __call__(self, values: Floats, positions: Positions) -> Floats:
        returned = self._run(values, positions)
        if self._room:
            self._calls.append(_Call(positions, values.copy(), returned))
            self._kept_bytes += 2 * values.nbytes
            while self._kept_bytes > self._room and len(self._calls) > 1:
                self._kept_bytes -= 2 * self._calls.popleft().given.nbytes
        return returned

    def read(self, values: Floats, positions: Positions) -> NDArray[Any]:
        """What a Read's function returns: a row for each position. Real numbers become float32."""
        is_square = self._edit.site in PAIR_SITES and 1 < len(positions) == values.shape[1]
        if is_square and self._row_shape is None:  # a row for each head would pass for one for each token
            self.read(values[:1], positions[:1])
        result = self._call(values, positions)
        rows = array_of(result)
        if rows is None or rows.shape[:1] != positions.shape:
            what = type(result).__name__ if rows is None else f"the shape {rows.shape}"
            order = ", so with the tokens first, unlike what it gets" * (self._edit.site in PAIR_SITES)
            raise RequestError(
                f"{self._name} returned {what} for {len(positions):,} tokens. It must return an array of "
                f"numbers with a row for each{order}."
            )
        self._row_shape = rows.shape[1:] if self._row_shape is None else self._row_shape
        if rows.shape[1:] != self._row_shape:
            raise RequestError(
                f"{self._name} returned rows of the shape {self._row_shape}, and then of {rows.shape[1:]}. "
                "All must have the same."
            )
        if rows.nbytes > _MAX_READ_BYTES:
            raise RequestError(
                f"{self._name} returned more than {_MAX_READ_BYTES / 1e9:g} GB at once. Return less, such as "
                "the largest features, or choose fewer positions."
            )
        return rows.astype(np.float32 if rows.dtype.kind == "f" else rows.dtype)

    def reread(self, values: Floats, positions: Positions) -> Floats:
        """What it makes of tokens that it has seen before, and that may now read other rows."""
        if self._edit.site == "scores":
            raise RequestError(
                f"{self._name} edited the scores of the token at position {positions[0]:,}, which therefore "
                f"cannot run again. {_REMEDY}"
            )
        if not self._calls or positions[0] < self._calls[0].positions[0]:
            raise RequestError(
                f"{self._name} made the row at position {positions[0]:,}, but only the last "
                f"{self._room / 2**20:,.0f} MiB of its calls are kept, so that token cannot run again. "
                f"{_REMEDY}"
            )
        result = np.empty_like(values)
        for call in self._calls:
            if call.positions[0] <= positions[-1] and positions[0] <= call.positions[-1]:
                _, rows, places = np.intersect1d(positions, call.positions, return_indices=True)
                if len(rows):
                    result[rows] = self._repeated(call, places, values[rows])
        return result

    def _repeated(self, call: _Call, places: Positions, values: Floats) -> Floats:
        """A function may mix the rows of a call, so it gets them all again, with `values` at `places`."""
        if _is_near(values, call.given[places], _ROUNDING):
            return call.returned[places]
        if _is_near(self._run(call.given, call.positions), call.returned, _ROUNDING):
            given = call.given.copy()
            given[places] = values
            return self._run(given, call.positions)[places]
        has_16_bits = not (values.view(np.uint32) & 0x1FFF).any()
        if has_16_bits and _is_near(values, call.given[places], _ROUNDING_16_BITS):
            return call.returned[places]
        raise RequestError(
            f"{self._name} made the row at position {call.positions[places[0]]:,}, whose token must now run "
            "again with other inputs. But it does not repeat its results: it keeps a state, or draws "
            f"from a generator that no seed reaches, such as `secrets` or `os.urandom`. {_REMEDY}"
        )

    def _run(self, values: Floats, positions: Positions) -> Floats:
        result, site = self._call(values, positions), self._edit.site
        shape, array = self._as_captured(values).shape, array_of(result)
        if array is None or array.shape != shape:
            what = f"the shape {array.shape}" if array is not None and array.ndim else type(result).__name__
            raise RequestError(
                f"{self._name} returned {what}. It must return an array of the shape {shape}, "
                "like the one that it was given."
            )
        edited = self._as_captured(array).astype(np.float32)
        is_sound = edited < np.inf if site in ("scores", "logits") else np.isfinite(edited)
        if not (is_sound | (values == -np.inf) & (site == "scores")).all() and (values < np.inf).all():
            raise RequestError(f"{self._name} returned NaN or infinity. Return finite numbers.")
        return edited

    def _as_captured(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Users know scores and attention with the heads first. It is its own inverse."""
        return rows.swapaxes(0, 1) if self._edit.site in PAIR_SITES else rows

    def _call(self, values: Floats, positions: Positions) -> object:
        _reseed(self._generators, (*self._entropy, int(positions[0])))
        extras = {"positions": positions.copy(), "layer": self._edit.layer}
        try:
            with _importable(self._modules):
                given = self._as_captured(values).copy()
                given = input_for(self._function, given) if self._edit.kind == "Read" else given
                return self._function(given, **{name: extras[name] for name in self._extras})
        except BaseException as error:  # sys.exit() in a hook is no reason to lose a rank
            frames = error.__traceback__.tb_next if error.__traceback__ else None
            trace = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
            trace += network_remedy(error)
            raise RequestError(f"{self._name} failed; the model is still running.\n{trace}") from None


class ShardHooks:
    """The hooks on one shard. Those of a held cache stay for as long as it, or a fork, has their rows."""

    def __init__(self, rank: int, fetch: FetchHooks) -> None:
        self._rank = rank
        self._fetch = fetch
        self._kept: dict[int, dict[_HookKey, UserHook]] = {}  # by sequence

    def begin(self, begin: Begin) -> Callable[[EditSpec], HookCall]:
        """Finds the function of each of a request's Hooks and Reads. The code is fetched if one is needed."""
        codes: list[HookCode] = []
        count = sum(edit.has_function and edit.kept_at is None for edit in begin.probes.edits)

        def hook_of(edit: EditSpec) -> HookCall:
            if edit.kept_at is not None:
                return self._remembered(begin.sequence, _HookKey(edit.kept_at, edit.hook, edit.layer)).reread
            codes[:] = codes or self._fetch(begin.request)
            if not codes:
                raise RequestError("The request has ended.")
            room = 0 if begin.keep_at is None else _MAX_KEPT_BYTES // count
            hook = UserHook(codes[edit.hook], edit, self._rank, room)
            if edit.kind == "Read":
                return hook.read
            if begin.keep_at is not None:
                key = _HookKey(begin.keep_at, edit.hook, edit.layer)
                self._kept.setdefault(begin.sequence, {})[key] = hook
            return hook

        return hook_of

    def follow(self, command: CacheOperation) -> None:
        if isinstance(command, Free):
            self._kept.pop(command.sequence, None)
        elif isinstance(command, Fork | RewindSequence):
            source = command.source if isinstance(command, Fork) else command.sequence
            if kept := self._kept.get(source):
                self._kept[command.sequence] = {
                    key: kept[key] for key in kept if key.kept_at < command.length
                }

    def _remembered(self, sequence: int, key: _HookKey) -> UserHook:
        if hook := self._kept.get(sequence, {}).get(key):
            return hook
        raise RequestError(
            "A Hook made rows of this cache before it was saved, or set aside for a restart. A file holds no "
            f"code, so their tokens cannot run again. {_REMEDY}"
        )


class _Unpickler(pickle.Unpickler):
    def __init__(self, code: HookCode) -> None:
        super().__init__(io.BufferedReader(io.BytesIO(code.pickled)))
        self._own = code.own

    def load_all(self) -> tuple[Any, list[ModuleType], list[Any]]:
        function = self.load()
        while isinstance(item := self.load(), tuple):
            setattr(*item)
        modules, generators, *_ = item
        return function, modules, generators

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] in self._own:
            raise ImportError(f"{module}.{name} is of a kind that cannot be copied, unlike a plain function")
        return super().find_class(module, name)


@contextlib.contextmanager
def _importable(modules: Sequence[ModuleType]) -> Iterator[None]:
    """An import inside a hook finds the copies that came with it, and no other hook does."""
    hidden = {each.__name__: sys.modules.get(each.__name__) for each in modules}
    sys.modules.update({each.__name__: each for each in modules})
    try:
        yield
    finally:
        for name, module in hidden.items():
            sys.modules.pop(name, None)
            sys.modules.update({name: module} if module else {})


def _reseed(generators: Sequence[Any], entropy: tuple[int, ...]) -> None:
    """Before each call, so that noise depends only on the seed and the place, whatever else has run."""
    torch = getattr(sys.modules.get("torch"), "default_generator", None)
    # NumPy seeds a new generator, such as a `default_rng()` inside a hook, with the system's `randbits`.
    # Python's global generator stands in, since a forked process seeds that one anew.
    vars(np.random.bit_generator)["randbits"] = random.getrandbits
    random.Random.seed = _seed_random  # type: ignore[method-assign]
    # One that is not imported keeps its place, so that the others' seeds do not depend on the engine.
    every: list[Any] = [np.random, random, *generators, torch, sys.modules.get("mlx.core.random"), _new_seeds]
    seeds = np.random.SeedSequence(entropy).generate_state(len(every), np.uint64).tolist()
    for generator, seed in zip(every, seeds, strict=True):
        if isinstance(generator, np.random.BitGenerator):
            generator.state = type(generator)(seed).state
        elif hasattr(generator, "manual_seed"):
            generator.manual_seed(seed)
        elif generator is not None:
            generator.seed(seed % 2**32)


def _seed_random(self: random.Random, a: Any = None, version: int = 2) -> None:
    _SEED_RANDOM(self, _new_seeds.getrandbits(128) if a is None else a, version)


def _is_near(values: Floats, others: Floats, tolerance: float) -> bool:
    ours, theirs = (each.reshape(len(each), -1).astype(np.float64) for each in (values, others))
    return bool((np.linalg.norm(ours - theirs, axis=1) <= tolerance * np.linalg.norm(theirs, axis=1)).all())


def _restore_source(function: Any, code: HookCode) -> None:
    """cloudpickle leaves out the file's name, without which a traceback shows no lines."""

    def named(compiled: CodeType) -> CodeType:
        inner = tuple(named(each) if isinstance(each, CodeType) else each for each in compiled.co_consts)
        return compiled.replace(co_filename=code.file, co_consts=inner)

    while isinstance(function, functools.partial):
        function = function.func
    if isinstance(function, FunctionType) and code.source:
        function.__code__ = named(function.__code__)
        linecache.cache[code.file] = (len(code.source), None, code.source.splitlines(True), code.file)


def _has_parameter(function: Any, name: str) -> bool:
    try:
        parameter = inspect.signature(function).parameters.get(name)
    except (TypeError, ValueError):  # many built-in functions have no signature
        return False
    return parameter is not None and parameter.default is inspect.Parameter.empty
