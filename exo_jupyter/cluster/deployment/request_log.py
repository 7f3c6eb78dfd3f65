"""Keeps a model's unfinished requests, with all that is needed to replay them on new ranks."""

import asyncio
import heapq
import itertools
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from exo_jupyter.cluster.deployment.cache_log import CacheLog
from exo_jupyter.cluster.deployment.maps import MAP_CANCELLED, RunningMap
from exo_jupyter.cluster.deployment.quotas import Quotas
from exo_jupyter.cluster.deployment.throughput import Throughput
from exo_jupyter.cluster.owners import Owner
from exo_jupyter.protocol.errors import CONTEXT_LENGTH_EXCEEDED, REQUEST_CANCELLED, Failure, RankError
from exo_jupyter.protocol.llm.cache_history import Appended, Untraceable
from exo_jupyter.protocol.llm.held_text import HeldText
from exo_jupyter.protocol.llm.interventions import HookCode
from exo_jupyter.protocol.llm.kv_cache import (
    CacheNews,
    Changed,
    Decide,
    ListCaches,
    Release,
    Revocable,
    new_revision,
)
from exo_jupyter.protocol.llm.requests import (
    Accepted,
    Conversation,
    Emitted,
    Ending,
    Finished,
    Generate,
    Notice,
    Output,
    Prefilled,
    Work,
)
from exo_jupyter.protocol.messages.rank import Cancel, ManagerCommand, Noted, Pause, Produced, Start
from exo_jupyter.protocol.status import RequestInfo, new_ticket
from exo_jupyter.protocol.wire import encode

OWN_CLIENT = 0  # the Manager's own requests
_MOST_LISTED = 20

_ids = itertools.count()  # shared, since the warm-up's log and the users' reach the same ranks


@dataclass
class _Entry:
    work: Work  # it holds the seed, and sampling depends only on that and the position
    deliver: Callable[[Output], None]
    hooks: Sequence[HookCode]
    owner: Owner | None  # None: the Manager itself, for a route
    ticket: str
    client: int
    paused: bool
    part_of: RunningMap | None
    arrived: float = field(default_factory=time.monotonic)
    hooked: set[int] = field(default_factory=set)  # the ranks that have fetched its hooks
    tokens: list[int] = field(default_factory=list)  # emitted so far
    held_text: HeldText = field(default_factory=HeldText)
    sent: bool = False  # to the present ranks
    cancelled: bool = False
    revoked: bool = False  # cancelled by its ticket, so its caller may not know
    prefilled: int = 0
    prompt_tokens: int = 0
    context: int = 0  # of the ranks that first took it
    suspected_of: RankError | None = None  # the last loss that it may have caused

    @property
    def length(self) -> int:
        return self.prompt_tokens + len(self.tokens)

    def start(self, request: int) -> Start:
        is_suspect = self.suspected_of is not None
        return Start(request, self.work, tuple(self.tokens), self.client, self.paused, is_suspect)

    def outgrows(self, context: int) -> bool:
        """Whether it would go on, if the model had not come back from a loss with only this context.

        A reply from a held cache may fit all the same, since its length counts evicted rows too.
        """
        if isinstance(self.work, Generate) and self.work.budget:  # its length says nothing of its rows
            return False
        generating = isinstance(self.work, Generate)
        complete = isinstance(self.work, Generate) and len(self.tokens) == self.work.max_tokens
        return context < self.context and self.length + generating > context and not complete

    def info(self) -> RequestInfo:
        generate = self.work if isinstance(self.work, Generate) else None
        is_chat = generate and isinstance(generate.prompt, Conversation)
        return RequestInfo(
            ticket=self.ticket,
            kind="chat" if is_chat else type(self.work).__name__.removesuffix("Request").lower(),
            origin=self.owner.origin if self.owner else "http",
            owner=self.owner.name if self.owner else "HTTP",
            seconds=int(time.monotonic() - self.arrived),
            prefilled=self.prefilled,
            prompt_tokens=self.prompt_tokens,
            tokens=len(self.tokens),
            max_tokens=generate.max_tokens if generate else None,
            paused=self.paused,
        )

    def explained(self, ending: Ending) -> Ending:
        """Turns a cancellation by ticket into a failure. Only a reply is still of use when cut short."""
        if not (self.revoked and ending == Finished("cancelled")):
            return ending
        if self.part_of:
            return MAP_CANCELLED
        message = "This request was cancelled from the Exo sidebar, or over HTTP."
        return (
            ending if isinstance(self.work, Generate) else Failure("request", message, code=REQUEST_CANCELLED)
        )


@dataclass(frozen=True)
class Attempt:
    """A request whose work alone the ranks are doing, since it may have caused an earlier loss."""

    request: int
    earlier_loss: RankError


class RequestLog:
    """Sees to it that each request ends exactly once. While there are no ranks, requests wait here.

    Attributes:
        cache_log: The caches that its requests have made.
        attempt: What the present ranks are attempting, if anything.
    """

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}
        self._maps: dict[str, RunningMap] = {}  # by ticket
        self.cache_log = CacheLog()
        self._send: Callable[[ManagerCommand], None] | None = None
        self.paused = False
        self._adopted = False  # whether the present ranks have been told of the held caches
        self._own: dict[int, asyncio.Queue[Output]] = {}  # the outputs of the requests of `ask`
        self._context = 0
        self._loss = RankError("")
        self.throughput = Throughput()
        self._quotas = Quotas()
        self.attempt: Attempt | None = None
        self._untried: dict[int, _Entry] = {}  # the suspects that have had no token since their loss

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, request: int) -> bool:
        return request in self._entries

    def running(self) -> tuple[tuple[RequestInfo, ...], int]:
        """The oldest requests and maps, less the housekeeping, and how many more there are."""
        housekeeping = (Release, Decide, ListCaches)
        rows: list[_Entry | RunningMap] = [
            *(
                each
                for each in self._entries.values()
                if not (each.part_of or isinstance(each.work, housekeeping))
            ),
            *(each for each in self._maps.values() if not each.revoked),
        ]
        oldest = heapq.nsmallest(_MOST_LISTED, rows, key=lambda each: each.arrived)
        return tuple(each.info() for each in oldest), len(rows) - len(oldest)

    def begin_map(self, ticket: str, owner: Owner, total: int) -> None:
        """Until `end_map`, the requests with this ticket are shown and cancelled together."""
        self._maps[ticket] = RunningMap(ticket, owner, total)

    def end_map(self, ticket: str) -> None:
        self._maps.pop(ticket, None)

    def attach(self, send: Callable[[ManagerCommand], None], context: int) -> None:
        self._send, self._context, self._adopted = send, context, False
        for request, entry in list(self._entries.items()):
            has_cache = isinstance(entry.work, Generate) and entry.work.cache is not None
            if entry.outgrows(context) and not has_cache:  # whose rows rank 0 counts
                self.fail(self._outgrown(), [request])
        if not self.paused:
            self.resume()

    def pause(self) -> None:
        """Holds new requests back, also from new ranks. What the ranks have goes on, with what it awaits."""
        self.paused = True

    def resume(self, present: Collection[int] = ()) -> None:
        """Sends the ranks all that waits. `present` are the held caches that new ranks have already."""
        self.paused = False
        if not self._send:
            return
        if not self._adopted:
            self._adopted = True
            for adoption in self.cache_log.adoptions():
                if adoption.cache not in present:
                    self._send(adoption)
        for request, entry in self._entries.items():
            if not entry.sent:
                entry.sent = True
                entry.hooked.clear()
                self._send(entry.start(request))

    async def ask(self, work: Work) -> list[Output]:
        """Runs a request of the Manager's own, which passes a pause and is never replayed.

        Its ending comes last. Raises RankError if there are no ranks, or if they go meanwhile.
        """
        if not self._send:
            raise RankError(str(self._loss))
        request, outputs = next(_ids), list[Output]()
        queue = self._own[request] = asyncio.Queue()
        self._send(Start(request, work, client=OWN_CLIENT))
        try:
            while not (outputs and isinstance(outputs[-1], Ending)):
                outputs.append(await queue.get())
        except asyncio.CancelledError:
            if request in self._own and self._send is not None:
                self._send(Cancel(request))
            raise
        finally:
            lost = self._own.pop(request, None) is None
        if lost:
            raise RankError(str(self._loss))
        return outputs

    def outgrows(self, context: int) -> bool:
        """Whether ranks with only this context would fail a request, or be unable to rebuild a cache."""
        requests = self._entries.values()
        return min(self.cache_log.longest(), self._context) > context or any(
            entry.outgrows(context) for entry in requests
        )

    def detach(self, loss: RankError | None) -> None:
        """Lets go of ranks that are lost or being stopped. Whatever still arrives from them is dropped."""
        self._send, self._loss, self.attempt = None, loss or self._loss, None
        self.throughput.rest()
        while self._own:
            self._own.popitem()[1].put_nowait(Finished("cancelled"))
        for entry in self._entries.values():
            entry.sent = False
        for request in [request for request, entry in self._entries.items() if entry.cancelled]:
            self.cancel(request)

    def submit(
        self,
        work: Work,
        deliver: Callable[[Output], None],
        hooks: Sequence[HookCode] = (),
        owner: Owner | None = None,
        ticket: str = "",
        client: int = OWN_CLIENT,
        paused: bool = False,
    ) -> int:
        """Takes a request, and returns its number. Raises RequestError if `client` has used up its quota."""
        request, part_of = next(_ids), self._maps.get(ticket)
        if part_of and part_of.revoked:
            raise MAP_CANCELLED.error()
        if not isinstance(work, Release | Decide):
            self._quotas.take(client, request, len(encode((work, hooks))))
        entry = _Entry(work, deliver, hooks, owner, ticket or new_ticket(), client, paused, part_of)
        self._entries[request] = entry
        # Until a loss is explained, a second request of its kind must not use up another restart.
        entry.suspected_of = next((e.suspected_of for e in self._untried.values() if not e.paused), None)
        goes_now = not self.paused or self._ends_a_turn(work)
        correction = self.cache_log.note(work, owner)
        if self._send and self._adopted and correction:
            self._send(correction)
        if self._send and goes_now:
            entry.sent = True
            self._send(entry.start(request))
        return request

    def set_paused(self, request: int, paused: bool) -> None:
        if (entry := self._entries.get(request)) and entry.paused != paused:
            entry.paused = paused
            if self._send and entry.sent:
                self._send(Pause(request, paused))

    def cancel(self, request: int) -> None:
        entry = self._entries.get(request)
        if not entry or isinstance(entry.work, Release):
            return None
        if self._send and entry.sent:
            entry.cancelled = True
            return self._send(Cancel(request))
        if isinstance(work := entry.work, Generate) and work.cache is not None and entry.tokens:
            edited = Untraceable("a reply with edits or a budget was cancelled while the ranks were away")
            change = edited if work.edits or work.budget else Appended(tuple(entry.tokens))
            self.cache_log.record(Changed(work.cache, (change,), new_revision()))
        return self._end([request], Finished("cancelled"))

    def revoke(self, ticket: str) -> bool:
        """Cancel the request or the map with this ticket, and return whether there is one."""
        if whole := self._maps.get(ticket):
            whole.revoked = True
        found = {request: entry for request, entry in self._entries.items() if entry.ticket == ticket}
        for request, entry in found.items():
            entry.revoked = True
            self.cancel(request)
        return bool(whole or found)

    def forget(self, owner: Owner) -> None:
        """Cancels the requests of a client that is gone, and frees its caches."""
        for request in [request for request, entry in self._entries.items() if entry.owner is owner]:
            self.cancel(request)
        for cache in self.cache_log.owned_by(owner):
            self.submit(Release(cache), lambda _: None)

    def hand_out_hooks(self, request: int, rank: int) -> Sequence[HookCode]:
        if entry := self._entries.get(request):
            entry.hooked.add(rank)
        return entry.hooks if entry else ()

    def hooked_at(self, rank: int | None) -> list[int]:
        """The requests whose hooks a rank has, any of which may be what ended it."""
        return [request for request, entry in self._entries.items() if entry.sent and rank in entry.hooked]

    def suspect(self, loss: RankError) -> None:
        """Has the next ranks attempt each request that these have, since one may have caused `loss`."""
        for request, entry in self._entries.items():
            if entry.sent:
                entry.suspected_of, self._untried[request] = loss, entry

    def note_attempt(self, request: int | None) -> None:
        """Answers rank 0's Attempting."""
        if self._send:
            entry = None if request is None else self._entries.get(request)
            loss = entry.suspected_of if entry else None
            self.attempt = Attempt(request, loss) if loss and request is not None else None
            self._send(Noted())

    def record(self, produced: Produced) -> None:
        if produced.request in self._own:
            for output in produced.outputs:
                self._own[produced.request].put_nowait(output)
        elif self._send and (entry := self._entries.get(produced.request)):
            for output in produced.outputs:
                if isinstance(output, CacheNews):
                    self._record_change(entry.work, output)
                    continue
                if isinstance(output, Emitted):
                    entry.held_text.follow(output)
                    if output.token:
                        entry.tokens.append(output.token.id)
                        self.throughput.count()
                        self._untried.pop(produced.request, None)
                        if entry.part_of:
                            entry.part_of.tokens += 1
                elif isinstance(output, Prefilled):
                    entry.prefilled, entry.prompt_tokens = output.done, output.total
                    if not isinstance(entry.work, Generate):  # the count is only for `running`
                        continue
                    entry.context = entry.context or self._context
                elif isinstance(output, Accepted) and isinstance(entry.work, Generate):
                    # Its caller can no longer drop turns, so a replay in a smaller context must not ask that.
                    entry.work = replace(entry.work, leave_room=False)
                elif isinstance(output, Ending):
                    is_refused = isinstance(output, Failure) and output.code == CONTEXT_LENGTH_EXCEEDED
                    if (is_refused or output == Finished("length")) and entry.outgrows(self._context):
                        output = self._outgrown()
                    self._end([produced.request], output)
                    return
                entry.deliver(output)

    def announce(self, notice: Notice) -> None:
        for entry in self._entries.values():
            entry.deliver(notice)

    def fail(self, failure: Failure, requests: Iterable[int] | None = None) -> None:
        """Ends these requests with `failure`; by default, all of them."""
        if requests is None:
            self._maps.clear()
        self._end(list(self._entries if requests is None else requests), failure)

    def _ends_a_turn(self, work: Work) -> bool:
        """Whether a change on the present ranks may be holding its cache until `work` comes."""
        if isinstance(work, Decide):
            unsent = (entry.work for entry in self._entries.values() if not entry.sent)
            return self._adopted and not any(
                isinstance(each, Revocable) and each.change_id == work.change_id for each in unsent
            )
        return self._adopted and isinstance(work, Release) and work.cache in self.cache_log

    def _record_change(self, work: Work, output: CacheNews) -> None:
        if not isinstance(work, Revocable):
            self.cache_log.record(output)
        elif Decide(work.cache, work.change_id, keep=False) not in (
            each.work for each in self._entries.values()
        ):
            self.cache_log.record(output, work.change_id)

    def _outgrown(self) -> Failure:
        message = (
            f"{self._loss}\nThe model came back with a context of only {self._context:,} tokens, too few for "
            "this request. Load it again once all its hosts are there."
        )
        return Failure("rank", message, self._loss.rank, self._loss.host)

    def _end(self, requests: list[int], ending: Ending) -> None:
        for request in requests:
            if entry := self._entries.pop(request, None):
                self._quotas.give_back(entry.client, request)
                self._untried.pop(request, None)
                if entry.part_of and isinstance(ending, Finished) and ending != Finished("cancelled"):
                    entry.part_of.done += 1
                for output in (*entry.held_text.release(), entry.explained(ending)):
                    entry.deliver(output)
        if not self._entries:
            self.throughput.rest()
