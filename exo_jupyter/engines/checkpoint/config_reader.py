"""Reads a config so that no setting goes unnoticed."""

import math
import re
from collections.abc import Mapping
from typing import Any

# Settings that never reach the arithmetic of inference: provenance, training and generation.
_INERT = re.compile(
    r"""_.* | .*_version | .*_token_ids? | .*dropout.* | .*_pdrop | unsloth_.* | transformers\.js_config
    | architectures | (torch_)?dtype | name_or_path | is_llama_config | tokenizer_class | task_specific_params
    | initializer_range | pretraining_tp | gradient_checkpointing | use_cache | cache_implementation
    | (use_)?flash_attn.* | attn_implementation | id2label | label2id | num_labels | problem_type
    | return_dict | output_(attentions|hidden_states) | chunk_size_feed_forward | pruned_heads
    | max_position_embeddings | original_max_position_embeddings | max_seq(uence)?_len(gth)? | seq_length
    | model_max_length | (max|min)_(length|new_tokens) | do_sample | temperature | top_[kp] | typical_p
    | .*_penalty | num_(beams|beam_groups|return_sequences) | .*no_repeat_ngram_size
    | .*_token_index | .*_loss_(coef|weight) | output_router_logits | num_logits_to_keep | is_decoder
    | num_nextn_predict_layers | mtp_.*
    """,
    re.VERBOSE,
)
# The description has turned these into its windows, its RoPEs and whether the head is tied.
_DESCRIBED = {
    *("model_type", "tie_word_embeddings", "rope_parameters"),
    *("layer_types", "sliding_window", "use_sliding_window", "max_window_layers"),
}
# These change no arithmetic either. Cache files have digests of them, so `is_inert` cannot take them in.
_FOR_PIPELINES = {"custom_pipelines", "generation_config"}


class Unsupported(Exception):
    """An engine declines a model. The message is a clause for users: "its weights are quantised"."""


class ConfigReader:
    """Checks each value that is read, and remembers which ones were. A null counts as absent."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self._read: set[str] = set()

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        value = self._values.get(name)
        return default if value is None else value

    def count(self, name: str, default: int | None = None, least: int = 1, most: int = 2**31) -> int:
        value = self.get(name, default)
        if type(value) is not int or not least <= value <= most:
            raise self.refusal(name)
        return value

    def positive(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.refusal(name)
        return float(value)

    def numbers(self, name: str) -> tuple[float, ...]:
        """A list of positive numbers."""
        values = self.get(name)
        if not isinstance(values, list) or not values:
            raise self.refusal(name)
        return tuple(ConfigReader({name: value}).positive(name) for value in values)

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.get(name, default)
        if value not in (True, False):
            raise self.refusal(name)
        return bool(value)

    def expect(self, name: str, *accepted: Any) -> None:
        """Decline unless the setting is absent or has one of these values."""
        if self.get(name) not in (None, *accepted):
            raise self.refusal(name)

    def unread(self) -> list[str]:
        """The settings that nobody asked for and that are not switched off."""
        return [
            name
            for name, value in self._values.items()
            if name not in self._read and value is not None and value is not False
        ]

    def decline_unread(self) -> None:
        """For an engine that has read all that it honours: decline if any other setting may matter."""
        self.expect("is_causal", True)
        for name in self.unread():
            if not is_inert(name) and name not in _DESCRIBED | _FOR_PIPELINES:
                raise Unsupported(f"its config has the unfamiliar setting {name}")

    def refusal(self, name: str) -> Unsupported:
        value = self._values.get(name)
        if value is None:
            return Unsupported(f"its config does not give {name}")
        return Unsupported(f"its config sets {name} to {value!r:.60}")


def is_inert(name: str) -> bool:
    return bool(_INERT.fullmatch(name))


def first_count(config: Mapping[str, Any], *names: str) -> int:
    """The first of these spellings of a setting that the config has as a positive integer, or 0."""
    return next((config[name] for name in names if isinstance(config.get(name), int) and config[name] > 0), 0)
