"""Reads a model's defaults for generating from its generation_config.json, as transformers does."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec

from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import LoadError, RequestError
from exo_jupyter.protocol.llm.sampling_params import MODEL_OPTIONS, Filters, Sampling

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Share = Annotated[float, msgspec.Meta(ge=0, le=1)]

_USUAL_TOP_K = 50  # what transformers takes for a model that samples
_PLACEHOLDER_LENGTH = 20  # a max_length that older versions of transformers wrote into every config
# Settings that would change the tokens and are not implemented, each with the value that turns it off.
_UNSUPPORTED: Mapping[str, Any] = {
    "constraints": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_time": None,
    "sequence_bias": None,
    "token_healing": False,
    "top_h": None,
    "watermarking_config": None,
}


class GenerationConfig(msgspec.Struct, frozen=True):
    """The settings that are honoured, under transformers' names, besides those of `Sampling`."""

    eos_token_id: int | tuple[int, ...] = ()
    do_sample: bool = False
    typical_p: Annotated[float, msgspec.Meta(gt=0)] = 1.0
    epsilon_cutoff: _Share = 0.0
    eta_cutoff: _Share = 0.0
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    bad_words_ids: tuple[Annotated[tuple[int, ...], msgspec.Meta(min_length=1)], ...] = ()
    no_repeat_ngram_size: _Count = 0
    min_length: _Count = 0
    min_new_tokens: _Count | None = None
    max_length: _Count = _PLACEHOLDER_LENGTH
    max_new_tokens: _Count = 0
    stop_strings: str | tuple[str, ...] = ()
    # These ask for a search in place of sampling, which a request has to decline.
    num_beams: _Count = 1
    penalty_alpha: float = 0.0
    dola_layers: str | tuple[int, ...] = ()
    top_k: int | None = None  # also the breadth of a contrastive search


_WithSampling: type[GenerationConfig] = msgspec.defstruct(  # type: ignore[assignment]
    "_WithSampling",
    [(name, option.kind | None, None) for name, option in MODEL_OPTIONS.items()],
    bases=(GenerationConfig,),
)


@dataclass(frozen=True)
class Defaults:
    """Fills in what a request leaves to the model: sampling, limits, stop strings and end tokens."""

    end_tokens: frozenset[int]
    settings: Mapping[str, float]  # those that a request or a card can replace
    config: GenerationConfig = field(default_factory=GenerationConfig)

    def with_card(self, settings: Mapping[str, float]) -> "Defaults":
        """Adds the settings of a model card, which come before the model's own."""
        return Defaults(self.end_tokens, {**self.settings, **settings}, self.config)

    @property
    def digest(self) -> str:
        """Only what is stated counts, so that a setting which a later release adds changes no digest."""
        fields = msgspec.structs.fields(self.config)
        stated = {f.name: value for f in fields if (value := getattr(self.config, f.name)) != f.default}
        facts = msgspec.json.encode([sorted(self.end_tokens), dict(self.settings), stated], order="sorted")
        return hashlib.sha256(facts).hexdigest()[:16]

    def fill(self, sampling: Sampling) -> Sampling:
        unset = {name: value for name, value in self.settings.items() if getattr(sampling, name) is None}
        filled = msgspec.structs.replace(sampling, **unset)
        if filled.temperature is None and (search := _search(self.config)):
            raise RequestError(
                f"This model's generation config asks for {search}, which is not supported. Pass "
                "temperature=0 for the likeliest tokens instead, or a higher temperature to sample."
            )
        return filled

    @property
    def stop_strings(self) -> tuple[str, ...]:
        stated = self.config.stop_strings
        return tuple(filter(None, [stated] if isinstance(stated, str) else stated))

    def max_tokens(self, prompt_length: int) -> int | None:
        """The longest reply, if any. A max_length that the prompt has reached cannot be meant for it."""
        length = self.config.max_length
        fits = length != _PLACEHOLDER_LENGTH and length > prompt_length
        return self.config.max_new_tokens or (length - prompt_length if fits else None)

    def filters(self, prompt_length: int, end_tokens: Collection[int]) -> Filters:
        config = self.config
        words = [word for word in config.bad_words_ids if word[1:] or word[0] not in self.end_tokens]
        least = config.min_length if config.min_new_tokens is None else prompt_length + config.min_new_tokens
        delays = [(config.begin_suppress_tokens, prompt_length + 1), (tuple(end_tokens), least)]
        return Filters(
            suppressed=(*config.suppress_tokens, *(word[0] for word in words if not word[1:])),
            delayed=tuple((tokens, length) for tokens, length in delays if tokens and length > prompt_length),
            bad_words=tuple(word for word in words if word[1:]),
            no_repeat_ngram_size=config.no_repeat_ngram_size,
            typical_p=config.typical_p,
            epsilon_cutoff=config.epsilon_cutoff,
            eta_cutoff=config.eta_cutoff,
            reply_from=prompt_length,
        )


def read_defaults(
    config: Mapping[str, Any], generation: Mapping[str, Any] | None, tokenizer_end: int | None
) -> Defaults:
    """Reads config.json and generation_config.json as they are stored. `generation` is None without one."""
    inherited = _stated(config.get("text_config") or {}) | _stated(config)
    file, stated = (
        ("config.json", inherited) if generation is None else ("generation_config.json", generation)
    )
    parsed = _parsed(file, _stated(stated))
    # Fine-tunes often name their end token only in the tokenizer, or leave it out of the generation config.
    older = _end_tokens(_parsed("config.json", _stated({"eos_token_id": inherited.get("eos_token_id")})))
    ends = _end_tokens(parsed) or older
    if tokenizer_end is not None and tokenizer_end not in older:
        ends |= {tokenizer_end}
    return Defaults(ends, _settings(file, parsed), parsed)


def _stated(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value not in (None, [])}


def _parsed(file: str, stated: Mapping[str, Any]) -> GenerationConfig:
    if unsupported := [name for name, off in _UNSUPPORTED.items() if stated.get(name, off) != off]:
        raise LoadError(
            f"The model's {file} sets {' and '.join(unsupported)}, which would change its replies and is not "
            "supported. Remove that from the file. For a model on the Hub, make a folder to edit and load "
            "with `hf download ID --local-dir FOLDER`."
        )
    try:
        return msgspec.convert(stated, _WithSampling, strict=False)  # "1" and 1.0 count as 1
    except msgspec.ValidationError as error:
        raise LoadError(f"The model's {file} has a setting that cannot be used: {error}. Mend it.") from None


def _end_tokens(config: GenerationConfig) -> frozenset[int]:
    stated = config.eos_token_id
    return frozenset([stated] if isinstance(stated, int) else stated)


def _settings(file: str, config: GenerationConfig) -> dict[str, float]:
    stated = _stated({name: getattr(config, name) for name in MODEL_OPTIONS})
    check = Checks(LoadError)
    try:
        settings = {name: MODEL_OPTIONS[name].checked(check, name, value) for name, value in stated.items()}
    except LoadError as error:
        raise LoadError(f"In the model's {file}, {error} Mend it.") from None
    if config.do_sample:
        settings = {"temperature": 1.0, "top_k": _USUAL_TOP_K} | settings
    else:
        settings["temperature"] = 0.0
    if _search(config):
        del settings["temperature"]
    return settings


def _search(config: GenerationConfig) -> str:
    if config.num_beams > 1:
        return f"beam search (num_beams={config.num_beams})"
    if config.penalty_alpha > 0 and not config.do_sample and (config.top_k is None or config.top_k > 1):
        return "contrastive search (penalty_alpha)"
    return "DoLa (dola_layers)" if config.dola_layers else ""
