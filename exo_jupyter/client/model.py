"""The user's handle to a running model."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from inspect import signature
from typing import Any, Self, TypeVar

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from exo_jupyter.client.arguments import (
    OPTIONS,
    AdapterLike,
    Ids,
    PromptLike,
    SchemaLike,
    ToolLike,
    generate_request,
    sample_seeds,
    score_request,
    templated,
)
from exo_jupyter.client.chat.chat import Chat, reopened
from exo_jupyter.client.compression import Budget
from exo_jupyter.client.facade import Facade, inner
from exo_jupyter.client.harvest.reader import Harvest
from exo_jupyter.client.harvest.run import run_harvest
from exo_jupyter.client.interventions.edit_specs import packed
from exo_jupyter.client.interventions.edits import Edit, Indices, Positions
from exo_jupyter.client.interventions.gradients import Metric
from exo_jupyter.client.interventions.lens import LensChoice, Predictions, unembed
from exo_jupyter.client.interventions.trace import Trace, trace_call
from exo_jupyter.client.kv_cache import file
from exo_jupyter.client.kv_cache.cache import HeldCache, KVCache, making, prefill
from exo_jupyter.client.maps import Errors, map_replies, map_scores, map_traces
from exo_jupyter.client.presenter import Displayed
from exo_jupyter.client.replay import replay
from exo_jupyter.client.reply import Reply
from exo_jupyter.client.rpc.connection import Connection
from exo_jupyter.client.rpc.model_proxy import ModelProxy
from exo_jupyter.client.stream import Stream, awaited
from exo_jupyter.client.user_files import PathLike
from exo_jupyter.client.weights import Weights, WeightsProxy
from exo_jupyter.config.validation import adapter_choice, integers, prompt_of
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.kv_cache import CacheList, ClearPrefixes, ListCaches
from exo_jupyter.protocol.llm.requests import Finished, Logits, ReasoningEffort
from exo_jupyter.protocol.model_spec import Site
from exo_jupyter.protocol.status import ModelInfo, Placed, Status, held

Public = TypeVar("Public")


@dataclass(frozen=True)
class Rank:
    """One process of a model, as it was when this was read. Sizes are in bytes, and up to a second old."""

    rank: int
    host: str
    pid: int | None
    layers: range
    engine: str
    threads: int
    memory: int
    peak_memory: int
    weight_bytes: int
    cache_bytes: int
    compute_seconds: float
    wait_seconds: float  # for other ranks, while requests were running
    heads: range | None = None  # its query heads in a tensor split, where `layers` are all of them


@dataclass(frozen=True)
class Adapter:
    """One of a model's LoRA adapters.

    Attributes:
        source: Its Hub id, with the commit in `revision`, or else its folder.
        digest: Of its weights and scales. It is the same under any name, and from any folder.
        rank: The largest among its updates.
        nbytes: The most memory that it takes on a pipeline's ranks together.
        is_default: Whether the model was loaded from it, so that it applies unless a call says otherwise.
    """

    name: str
    source: str
    revision: str | None
    digest: str
    rank: int
    nbytes: int
    is_default: bool


def rank_record(kind: type[Public], info: Placed) -> Public:
    """What the Manager says of a rank, as the public dataclass `kind`, which has its spans as ranges."""
    heads = range(*info.portion.heads) if info.portion else None
    known = msgspec.structs.asdict(info) | {"layers": range(info.start, info.stop), "heads": heads}
    return kind(**{name: known[name] for name in signature(kind).parameters})


class Model(Facade[ModelProxy], Displayed):
    """A model on its ranks. Get one from `load`, `get` or `models`. Calls are safe from any thread.

    A prompt is a string (continued as it is), a list of token ids, or a list of OpenAI-style messages
    (put through the model's chat template). If the same model is loaded again under its name, this goes
    on with it.
    """

    def __init__(self, connection: Connection, info: ModelInfo, *, started: bool = False) -> None:
        self._inner = ModelProxy(connection, info)
        self._started = started
        self._weights = WeightsProxy(self._inner)

    @property
    def name(self) -> str:
        return self._inner.target.name

    @property
    def status(self) -> Status:
        """One of "loading", "ready", "restarting", "failed" and "stopped"."""
        return self._inner.info().status

    @property
    def n_layers(self) -> int:
        return self._inner.settled().n_layers

    @property
    def context(self) -> int:
        """The most rows that a cache may hold: without evictions, a prompt's and its reply's together."""
        return self._inner.info().context

    @property
    def revision(self) -> str | None:
        """The commit on the Hub that all ranks run; None for a folder."""
        return self._inner.settled().revision

    @property
    def adapters(self) -> dict[str, Adapter]:
        """Its LoRA adapters, by the names that `adapter=` takes."""
        return {each.name: Adapter(**msgspec.structs.asdict(each)) for each in self._inner.settled().adapters}

    @property
    def transport(self) -> str | None:
        """What carries its ranks' traffic now: "mpi", "encrypted" or "ucx". None until it is planned."""
        return self._inner.info().transport

    @property
    def vocab_size(self) -> int:
        """The width of the logits."""
        return self._inner.settled().vocab_size

    @property
    def config(self) -> dict[str, Any]:
        """config.json, with transformers' defaults. A multimodal model's text settings are on top."""
        return dict(json.loads(self._weights.outline.config))

    @property
    def hidden_size(self) -> int:
        """The width of the residual stream."""
        return self._weights.layers[0].hidden

    @property
    def n_heads(self) -> int:
        """The query heads of each layer with attention; 0 if there is none."""
        return self._weights.head_size("heads")

    @property
    def n_kv_heads(self) -> int:
        """Likewise, the key-value heads."""
        return self._weights.head_size("kv_heads")

    @property
    def head_dim(self) -> int:
        """Likewise, the width of a head's values."""
        return self._weights.head_size("head_dim")

    @property
    def weights(self) -> Weights:
        """Its matrices and tensors, which are fetched from the ranks when they are asked for."""
        return Weights(self._weights)

    @property
    def ranks(self) -> list[Rank]:
        """The processes that now hold the model; none once it has failed or stopped."""
        return [rank_record(Rank, each) for each in self._inner.info().ranks]

    def generate(
        self,
        prompt: PromptLike,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        min_p: float | None = None,
        seed: int | None = None,
        repetition_penalty: float | None = None,
        presence_penalty: float = 0,
        frequency_penalty: float = 0,
        logit_bias: Mapping[Any, float] | None = None,
        stop: str | Sequence[str] | None = None,
        ignore_eos: bool = False,
        top_logprobs: int = 0,
        thinking: bool | None = None,
        reasoning_effort: ReasoningEffort | None = None,
        template_options: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        tools: Sequence[ToolLike] | None = None,
        schema: SchemaLike | None = None,
        regex: str | re.Pattern[str] | None = None,
        choices: Sequence[str] | None = None,
        adapter: AdapterLike = None,
        edits: Sequence[Edit] | None = None,
        budget: Budget | None = None,
        reuse: bool = True,
        speculate: bool | None = None,
        capture: Sequence[Site] | Site | None = None,
        layers: Indices = None,
        positions: Positions = None,
    ) -> Reply:
        """Answer or continue `prompt`. None takes the default from the model's generation_config.json.

        Args:
            max_tokens: Without it, the reply runs to an end token, or to the model's or context's limit.
            temperature: 0 always takes the likeliest token, as does a model that states no default.
            top_p: Sample among the likeliest tokens that together have this probability.
            top_k: Sample among this many of the likeliest tokens; 0 or -1 for all.
            min_p: Sample among tokens with at least this share of the likeliest one's probability.
            seed: The same seed gives the same reply, whatever else the model is doing. Default: a new one.
            repetition_penalty: Above 1, lowers the logits of tokens in the prompt or the reply so far.
            presence_penalty: Is taken from the logit of each token that the reply has so far.
            frequency_penalty: Likewise, once for each time that it has it.
            logit_bias: What to add to the logits of tokens: ids, or strings that are one token each.
            stop: The reply ends before the first of these strings.
            ignore_eos: Go on past end tokens.
            top_logprobs: How many alternatives to record for each token.
            thinking: Whether a model that can reason before it answers does so. Needs messages.
            reasoning_effort: From "none" to "max". The model gets the nearest level that it has.
            template_options: Variables of the chat template, such as a date or documents.
            continue_final_message: Go on with the assistant's last message, instead of adding one.
            tools: Functions or OpenAI tool schemas that the model may ask for. Only a Chat runs them.
            schema: A JSON Schema, a dataclass or a pydantic model that the answer must follow.
            regex: A regular expression that the whole answer must match.
            choices: The answer is exactly one of these strings.
            adapter: One of `adapters`, or False for the base model. Default: the base, unless the model was
                loaded from an adapter.
            edits: Steer, Patch, Ablate and the like, for this request alone.
            budget: Compresses its KV cache as it grows, so that it may run on past the context.
            reuse: Whether it may start from a cached prefix, and leave one. Not with edits, captures or a
                budget.
            speculate: False turns off guessing tokens ahead, by lookup or a draft, which saves time. On
                mlx it can change the rounding.
            capture: Sites, as for `trace`, which `reply.trace` then has for the prompt and the reply.
            layers: Of the captures. Default: all that have them.
            positions: Of the captures, such as "reply". Default: all.

        Raises:
            RequestError: The request was refused or failed; the model is unharmed.
            RankError: A rank was lost. Its `partial` is the reply so far, as is an interrupt's.
        """
        given = locals()  # all else happens inside `awaited`, where an interrupt gets its `partial`
        return awaited(lambda: self.stream(prompt, **{name: given[name] for name in OPTIONS}), seed)

    def stream(self, prompt: PromptLike, **options: Any) -> Stream:
        """Like `generate`, with the same options, but returns at once."""
        return Stream(self._inner, *generate_request(prompt, **options), options.get("schema"))

    def map(
        self,
        prompts: Iterable[PromptLike],
        *,
        errors: Errors = "raise",
        checkpoint: PathLike | None = None,
        progress: bool = True,
        **options: Any,
    ) -> list[Reply]:
        """The reply to each prompt, in order, as `generate` would give it with these options.

        All are checked first. They then run together, and a beginning that they share is read once. An
        interrupt or an error has the replies that were finished in its `partial`, with None for the others.
        Cancelling it from the sidebar raises RequestError.

        Args:
            errors: With "return", a failed prompt's place holds its error, and the others go on.
            checkpoint: A JSON Lines file for the replies. The same call again runs only those that it lacks.
            **options: `seed`, `adapter` and `edits` may be lists, with a value for each prompt.
        """
        return map_replies(
            self._inner, prompts, progress, options | {"errors": errors, "checkpoint": checkpoint}
        )

    def sample(
        self, prompt: PromptLike, *, n: int, seed: int | None = None, progress: bool = True, **options: Any
    ) -> list[Reply]:
        """`n` replies to one prompt, which is read once. They have the seeds `seed`, `seed + 1` and so on.

        Each is what `generate` gives with its seed, so pass a `temperature` if the model is greedy by
        default. The other options, and an interrupt's `partial`, are those of `map`.
        """
        if seed is None and options.get("checkpoint") is not None:
            raise RequestError("With a checkpoint, pass a seed: a second run has to draw the same samples.")
        seeds = sample_seeds(n, seed)
        prompt_of(prompt)  # so that a refusal speaks of no list of prompts
        return self.map([prompt] * len(seeds), seed=seeds, progress=progress, **options)

    def replay(
        self,
        record: Mapping[str, Any],
        *,
        edits: Sequence[Edit] | None = None,
        schema: SchemaLike | None = None,
    ) -> Any:
        """Make a Reply or a Trace again from its `record`, on any split and engine.

        A ReplayWarning names what differs from the record: the model, its set-up, or what came out.

        Args:
            edits: A record holds no code, so pass its Hooks and Reads again, or all the edits that it had.
            schema: Likewise the class that `parsed` was an instance of.
        """
        return replay(self._inner, record, edits, schema)

    def chat(
        self,
        system: str | None = None,
        tools: Sequence[ToolLike] | None = None,
        *,
        messages: Sequence[Mapping[str, Any]] = (),
        **options: Any,
    ) -> Chat:
        """Start a conversation.

        Args:
            system: The system prompt.
            tools: Functions, which the chat runs in this process when the model calls them, or OpenAI
                tool schemas, whose results you supply.
            messages: An OpenAI-style history to go on from.
            **options: Defaults for every turn: those of `generate`, `max_rounds` (how often tools are run
                in one turn; 8) and `overflow` ("drop" leaves the oldest turns out of a prompt that would
                outgrow the context, and "error" raises).
        """
        return Chat(self, system, tools, messages, options)

    def open_chat(self, path: PathLike, *, tools: Sequence[ToolLike] | None = None, **options: Any) -> Chat:
        """Go on with what `Chat.save` wrote. A file holds no code: pass the functions again as `tools`."""
        return reopened(self, path, tools, options)

    def logits(
        self,
        prompt: PromptLike,
        *,
        positions: Ids | None = None,
        adapter: AdapterLike = None,
        edits: Sequence[Edit] | None = None,
    ) -> Floats:
        """The logits after each token, [tokens, vocab], or only at `positions` (-1 is the last)."""
        wanted = None if positions is None else integers("positions", positions)
        wire, hooks = packed(edits)
        work = Logits(prompt_of(prompt), wanted, wire, adapter=adapter_choice(adapter))
        if wanted == ():
            return np.empty((0, self.vocab_size), np.float32)
        return self._inner.rows(work, hooks)

    def score(
        self,
        prompt: PromptLike,
        *,
        continuation: str | Ids | None = None,
        adapter: AdapterLike = None,
        edits: Sequence[Edit] | None = None,
        reuse: bool = True,
        **template: Any,
    ) -> Floats:
        """The logprob of each token after the first, [tokens - 1]. The logits never leave the ranks.

        Args:
            continuation: Text or ids that follow the prompt. The result then has a logprob for each of their
                tokens instead. Text is tokenised apart from the prompt, so give it its leading space.
            adapter: As for `generate`.
            edits: For them, a continuation is the "reply".
            reuse: Whether a continuation's prompt may start from a cached prefix, and leave one.
            **template: For messages, the options of `tokenize`, such as `thinking`.
        """
        options = {"continuation": continuation, "adapter": adapter, "edits": edits, "reuse": reuse}
        return self._inner.rows(*score_request(prompt, **options, **template))

    def trace(
        self,
        prompt: PromptLike,
        *,
        capture: Sequence[Site] | Site | None = None,
        layers: Indices = None,
        positions: Positions = None,
        adapter: AdapterLike = None,
        edits: Sequence[Edit] | None = None,
        logits: bool = True,
        gradient: Metric | None = None,
    ) -> Trace:
        """Run `prompt` once, and bring activations here.

        Args:
            capture: Sites, which are the attributes of a Trace; [] for the logits alone. Default: "residual"
                and "attention", where the model has them.
            layers: Default: all that have what is captured.
            positions: The tokens whose logits and activations are kept: a list or a slice. Default: all.
            adapter: As for `generate`. The trace's lens and attribution use it too.
            edits: Steer, Patch, Ablate and the like. A capture shows its site after the edits there.
            logits: False leaves them out, and stops after the last layer that is needed.
            gradient: LogitDiff, LogProb, Loss or Direction. The trace then has its value as `metric`, and
                its `gradients` by every capture. It needs an engine that has gradients.
        """
        options = {"capture": capture, "layers": layers, "positions": positions, "edits": edits}
        return trace_call(
            self._inner, prompt, logits=logits, gradient=gradient, adapter=adapter, **options
        ).run()

    def map_trace(
        self,
        prompts: Iterable[PromptLike],
        *,
        errors: Errors = "raise",
        progress: bool = True,
        **options: Any,
    ) -> list[Trace]:
        """The trace of each prompt, with the options of `trace`. They run together, as in `map`.

        `edits` may have a list for each prompt, and `gradient` a metric for each. The traces together may
        take half of the memory that is free.
        """
        return map_traces(self._inner, prompts, progress, options | {"errors": errors})

    def map_score(
        self,
        prompts: Iterable[PromptLike],
        *,
        errors: Errors = "raise",
        checkpoint: PathLike | None = None,
        progress: bool = True,
        **options: Any,
    ) -> list[Floats]:
        """The scores of each prompt, with the options of `score`. They run together, as in `map`.

        `continuation` may be a list with a text, or a list of ids, for each prompt.
        """
        return map_scores(
            self._inner, prompts, progress, options | {"errors": errors, "checkpoint": checkpoint}
        )

    def harvest(
        self,
        texts: Iterable[PromptLike],
        *,
        to: PathLike,
        layers: Indices = None,
        site: Site = "residual",
        positions: Positions = None,
        max_tokens: int | None = None,
        adapter: AdapterLike = None,
        edits: Sequence[Edit] | None = None,
        progress: bool = True,
    ) -> Harvest:
        """Write the activations of any number of texts to a folder. A second call does only what is missing.

        An interrupt or an error keeps the texts that were finished, and has them in its `partial`.

        Args:
            texts: Prompts, from a list or a generator. An empty one keeps its number, and has no rows.
            to: The folder. One that holds a harvest of other texts or with other options is refused.
            layers: Default: all that have the site. The model runs only as far as the last of them.
            site: Any that `trace` captures, but "attention" and "scores".
            positions: The tokens of each text that get a row: a list or a slice. Default: all.
            max_tokens: Longer texts are cut to this. Without it, one beyond the context is an error.
            adapter: As for `generate`.
            edits: They apply to every text.
        """
        return run_harvest(
            self._inner,
            texts,
            to=to,
            layers=layers,
            site=site,
            positions=positions,
            max_tokens=max_tokens,
            adapter=adapter,
            edits=edits,
            progress=progress,
        )

    def unembed(
        self,
        vectors: ArrayLike,
        top_k: int = 10,
        *,
        tokens: Sequence[int | str] | None = None,
        adapter: AdapterLike = None,
    ) -> Predictions:
        """The logit lens for your own vectors, [n, hidden] or [hidden]: the final norm, and then the head.

        Args:
            top_k: How many of the likeliest tokens to report.
            tokens: Report these in place of the likeliest: ids, or strings that are one token each.
            adapter: As for `generate`. It matters only if it changes the head.
        """
        choice = LensChoice.of(self._inner, top_k, tokens)
        return unembed(self._inner, vectors, choice, adapter_choice(adapter))

    def prefill(
        self,
        prompt: PromptLike,
        *,
        adapter: AdapterLike = None,
        edits: Sequence[Edit] | None = None,
        reuse: bool = True,
    ) -> KVCache:
        """Run `prompt`, and keep its cache on the ranks. The options are as for `generate`.

        All that the cache reads later runs with the same adapter.
        """
        reuse = Checks(RequestError).flag("reuse", reuse)
        return prefill(self._inner, prompt, adapter_choice(adapter), packed(edits), reuse)

    def restore(self, path: PathLike) -> KVCache:
        """Read what `KVCache.save` wrote, on any split and engine. Another model's file is refused."""
        with making(self._inner) as cache:
            file.restore(self._inner, inner(cache).key, path)
        return cache

    def caches(self) -> list[HeldCache]:
        """What the ranks hold between requests: every kernel's handles, then prefixes, the oldest first."""
        listed = self._inner.ask(ListCaches(), CacheList).caches
        return [HeldCache(each.kind, list(each.tokens), list(each.rank_bytes)) for each in listed]

    def clear_prefixes(self) -> None:
        """Drop the caches that are kept for prefix reuse. Handles keep theirs."""
        self._inner.ask(ClearPrefixes(), Finished)

    def tokenize(
        self,
        prompt: PromptLike,
        *,
        tools: Sequence[ToolLike] | None = None,
        thinking: bool | None = None,
        reasoning_effort: ReasoningEffort | None = None,
        template_options: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> list[int]:
        """Exactly the ids that `prompt` would run as, start token included.

        After an assistant's last message only `generate` and `stream` open a further turn.
        """
        return self._inner.tokenize(templated(prompt, locals()))

    def detokenize(self, ids: Ids) -> str:
        """The text of `ids`, special tokens included."""
        return self._inner.detokenize(integers("ids", ids))

    def unload(self) -> None:
        """Stop the model for everyone, and return when its processes are gone."""
        self._inner.unload()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Unloads only the load that was started by the call that returned this handle."""
        if self._started:
            self._inner.unload(only_first=True)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Model):
            return NotImplemented
        mine, theirs = self._inner.known, inner(other).known
        is_alike = bool(mine.identity) and (mine.name, mine.identity) == (theirs.name, theirs.identity)
        return is_alike or mine.id == theirs.id

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        info = self._inner.info()
        ranks = ", ".join(f"{held(rank).start}-{held(rank).stop - 1} ({rank.engine})" for rank in info.ranks)
        unit = "heads" if any(rank.portion for rank in info.ranks) else "layers"
        return f"<Model {info.name!r} {info.status}{f': {unit} {ranks}' if ranks else ''}>"
