"""What an adapter_config.json means: PEFT's or mlx-lm's. A setting that is not honoured is refused."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

import msgspec

from exo_jupyter.engines.checkpoint.config_reader import Unsupported

_T = TypeVar("_T")

_MOST_RANK = 2**16
# Provenance, training, and the details of what another setting switches on.
_INERT = re.compile(
    r"""task_type | auto_mapping | peft_version | base_model_name_or_path | revision | inference_mode
    | lora_dropout | megatron_core | qalora_group_size | runtime_config | unsloth_.*
    | (loftq|eva|corda|astra|lora_ga)_config
    # It says how the base's matrices are stored. The adapter's own are the same either way.
    | fan_in_fan_out
    """,
    re.VERBOSE,
)
_KEEPING_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")  # initialisations
_MERGE = "Merge it into its base with PEFT's merge_and_unload(), save that to a new folder, and load it"
_RETRAIN = "Run it with PEFT, or train a plain LoRA adapter"
_CONVERT = (
    "Save it as a plain LoRA adapter, with PEFT's save_pretrained(path_initial_model_for_weight_conversion=)"
)
# The kinds that have a name of their own, and whether PEFT can merge them.
_KINDS = {
    "use_dora": ("DoRA", _MERGE),
    "lora_bias": ("a bias for each update", _RETRAIN),
    "modules_to_save": ("whole modules that were trained", _MERGE),
    "trainable_token_indices": ("trained tokens", _MERGE),
    "target_parameters": ("LoRA on bare parameters, such as experts", _MERGE),
    "use_bdlora": ("block-diagonal LoRA", _MERGE),
    "alora_invocation_tokens": ("activated LoRA", _RETRAIN),
    "layer_replication": ("repeated layers", _RETRAIN),
    "use_qalora": ("QA-LoRA", _RETRAIN),
    "arrow_config": ("Arrow routing", _RETRAIN),
}


class Refused(Unsupported):
    """An adapter cannot be applied. It has a remedy of its own, as a sentence without its full stop."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(reason)
        self.remedy = remedy


class Factor(NamedTuple):
    """What a tensor of an adapter is: one of a module's two factors, or a copy of its own weight or bias."""

    module: str
    kind: Literal["a", "b", "weight", "bias"]


class AdapterConfig(ABC):
    """One library's way to save an adapter."""

    library: ClassVar[Literal["peft", "mlx-lm"]]
    weights: ClassVar[str]  # the file's name
    merge: ClassVar[str]  # the remedy for whatever we do not apply

    @abstractmethod
    def factor(self, tensor: str) -> Factor | None:
        """None for a tensor that plain LoRA does not have."""

    @abstractmethod
    def rank_and_scale(self, module: str) -> tuple[int, float]:
        """Raises Unsupported if the config does not adapt this module."""


def read_config(written: Mapping[str, Any], tensors: Collection[str]) -> AdapterConfig:
    """Raises Unsupported unless it is plain LoRA. `tensors` are the names in its file."""
    return _Peft(written, tensors) if config_class(written) is _Peft else _MlxLm(written)


def config_class(written: Mapping[str, Any]) -> type[AdapterConfig]:
    if "peft_type" in written:
        return _Peft
    if "lora_parameters" in written or "fine_tune_type" in written:
        return _MlxLm
    raise Unsupported("its adapter_config.json has neither PEFT's peft_type nor mlx-lm's lora_parameters")


class _PeftSettings(msgspec.Struct):
    peft_type: str
    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str = []
    layers_to_transform: list[int] | int = []
    layers_pattern: list[str] | str = []
    init_lora_weights: bool | str = True
    bias: str = "none"
    ensure_weight_tying: bool = False


class _Peft(AdapterConfig):
    library, weights, merge = "peft", "adapter_model.safetensors", _MERGE
    _TENSOR = re.compile(
        r"(?:base_model\.model\.)?(?P<module>.+?)\."
        r"(?:lora_(?P<linear>[AB])\.weight|lora_embedding_(?P<table>[AB])"
        r"|(?:base_layer\.)?(?P<copy>weight|bias))"
    )

    def __init__(self, written: Mapping[str, Any], tensors: Collection[str]) -> None:
        if str(kind := written["peft_type"]).strip().upper() != "LORA":
            remedy = f"{_MERGE}. A kind that PEFT cannot merge, such as prompt tuning, runs only there"
            raise Refused(f"its peft_type is {kind!r:.60}, and only 'LORA' is applied", remedy)
        self._settings = settings = _converted(written, _PeftSettings)
        for name, value in written.items():
            if value and name not in _PeftSettings.__struct_fields__ and not _INERT.fullmatch(name):
                what, remedy = _KINDS.get(name, ("a setting that we do not know", _MERGE))
                raise Refused(f"it sets {name:.60} to {value!r:.60} ({what})", remedy)
        start = settings.init_lora_weights
        if (start.lower() if isinstance(start, str) else start) not in _KEEPING_THE_BASE:
            raise Refused(
                f"it sets init_lora_weights to {start!r:.60}, so it was trained on a base that this changed",
                _MERGE if start == "loftq" else _CONVERT,
            )
        if settings.bias != "none" and any(name.endswith(".bias") for name in tensors):
            raise Refused(f"it sets bias to {settings.bias!r:.60} (trained biases)", _MERGE)
        if settings.ensure_weight_tying and any(".lora_embedding_" in name for name in tensors):
            # PEFT's merge would add the update twice.
            raise Refused("it sets ensure_weight_tying (one update for the embedding and the head)", _RETRAIN)

    def factor(self, tensor: str) -> Factor | None:
        if not (found := self._TENSOR.fullmatch(tensor)):
            return None
        kind: Any = found["copy"] or (found["linear"] or found["table"]).lower()
        return Factor(found["module"], kind)

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        settings = self._settings
        try:
            if setting := self._left_out_by(module):
                raise Unsupported(f"it has tensors for {module}, which its {setting} leaves out")
            rank = _by_pattern(settings.rank_pattern, module, settings.r)
            alpha = _by_pattern(settings.alpha_pattern, module, settings.lora_alpha)
        except (re.error, RecursionError, OverflowError) as error:
            raise Unsupported(f"one of its config's patterns is no regular expression ({error})") from None
        _check_numbers(rank, alpha)
        return rank, alpha / (math.sqrt(rank) if settings.use_rslora else rank)

    def _left_out_by(self, module: str) -> str | None:
        """The setting, if any, for which PEFT would pass over this module's tensors."""
        settings = self._settings
        targets, layers = settings.target_modules, _listed(settings.layers_to_transform)
        if settings.exclude_modules and _is_among(module, settings.exclude_modules):
            return "exclude_modules"
        if targets is not None and targets != "all-linear" and not _is_among(module, targets):
            return "target_modules"
        if not layers or isinstance(targets, str) or module in (targets or ()):
            return None
        lists = _listed(settings.layers_pattern or r"[^.]*")
        numbers = (re.search(rf"(?:^|\.)(?:{each})\.(?P<layer>\d+)\.", module) for each in lists)
        found = next(filter(None, numbers), None)
        return None if found and int(found["layer"]) in layers else "layers_to_transform"


class _MlxLmSettings(msgspec.Struct, forbid_unknown_fields=True):
    rank: int
    scale: float
    dropout: float = 0
    keys: list[str] = []  # the tensors show what was adapted
    alpha: float = 0  # earlier versions wrote it, and mlx-lm passes over it


class _MlxLm(AdapterConfig):
    """Its config is the command line of the training, of which only these few settings are ever read."""

    library, weights = "mlx-lm", "adapters.safetensors"
    merge = "Merge it into its base with mlx_lm.fuse, and load the model that this saves"

    def __init__(self, written: Mapping[str, Any]) -> None:
        if written.get("use_dora"):
            remedy = f'Set "fine_tune_type": "dora" in its adapter_config.json. {self.merge}'
            raise Refused("it sets use_dora (DoRA)", remedy)
        if (kind := written.get("fine_tune_type", "lora")) != "lora":
            raise Refused(f"its fine_tune_type is {kind!r:.60}, and only 'lora' is applied", self.merge)
        self._settings = _converted(written.get("lora_parameters"), _MlxLmSettings)
        _check_numbers(self._settings.rank, self._settings.scale)

    def factor(self, tensor: str) -> Factor | None:
        module, _, leaf = tensor.rpartition(".")
        return Factor(module, "a" if leaf == "lora_a" else "b") if leaf in ("lora_a", "lora_b") else None

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        return self._settings.rank, self._settings.scale


def _converted(written: Any, kind: type[_T]) -> _T:
    """A null counts as absent."""
    if isinstance(written, Mapping):
        written = {name: value for name, value in written.items() if value is not None}
    try:
        return msgspec.convert(written, kind)
    except (msgspec.ValidationError, OverflowError, UnicodeError) as error:
        raise Unsupported(f"its adapter_config.json is not valid ({error!s:.200})") from None


def _check_numbers(rank: int, scale: float) -> None:
    if not (0 < rank <= _MOST_RANK and math.isfinite(scale)):
        raise Unsupported(f"its adapter_config.json gives the rank {rank} and the scale or alpha {scale}")


def _listed(given: list[_T] | _T) -> list[_T]:
    return given if isinstance(given, list) else [given]


def _is_among(module: str, names: list[str] | str) -> bool:
    """A list has whole names or their ends, and a string is a regular expression."""
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return any(f".{module}".endswith(f".{name}") for name in names)


def _by_pattern(patterns: Mapping[str, _T], module: str, default: _T) -> _T:
    """The value of the first pattern that matches the end of the module's name."""
    matching = (value for each, value in patterns.items() if re.match(rf"(.*\.)?({each})$", module))
    return next(matching, patterns.get(module, default))
