"""What generation_config.json does to a reply."""

import numpy as np
import pytest
from transformers import GenerationConfig as TheirConfig

from exo_jupyter.conformance.checkpoints import END
from exo_jupyter.protocol.errors import LoadError, RequestError
from exo_jupyter.protocol.llm.interventions import Probes
from exo_jupyter.protocol.llm.requests import Emitted, Finished, Generate, TokenIds
from exo_jupyter.protocol.llm.sampling_params import MODEL_OPTIONS, Sampling
from exo_jupyter.protocol.messages.step import Sampled
from exo_jupyter.rank.llm.sampler import Sampler
from exo_jupyter.text.generation_config import GenerationConfig, read_defaults
from tests.support.text_worker import Inputs
from tests.text.chat_formats import vocabulary_of

A, B, C = b"abc"


@pytest.mark.parametrize(
    ("config", "generation", "tokenizer", "ends"),
    [
        ({"eos_token_id": 1}, {"eos_token_id": [2, 3]}, 2, {2, 3}),
        ({"eos_token_id": 1}, {"eos_token_id": 2}, 1, {2}),
        ({"eos_token_id": 1}, {"eos_token_id": 1}, 4, {1, 4}),
        ({"eos_token_id": 1}, {"eos_token_id": None}, 1, {1}),
        ({"eos_token_id": 1, "text_config": {"eos_token_id": 2}}, None, None, {1}),
        ({"eos_token_id": None, "text_config": {"eos_token_id": [2, 3]}}, None, None, {2, 3}),
        ({"eos_token_id": 257.0}, None, None, {257}),
        ({}, {"eos_token_id": [257.0, "2"]}, None, {257, 2}),
        ({}, None, None, set()),
    ],
)
def test_the_generation_config_corrects_the_end_tokens_of_the_config(config, generation, tokenizer, ends):
    assert read_defaults(config, generation, tokenizer).end_tokens == ends


@pytest.mark.parametrize(
    ("generation", "temperature", "top_k"),
    [
        ({}, 0, None),
        ({"do_sample": True}, 1, 50),
        ({"do_sample": True, "top_k": None}, 1, 50),
        ({"do_sample": True, "top_k": 0}, 1, 0),
        ({"do_sample": True, "top_k": -1}, 1, -1),
        ({"temperature": 0.6}, 0, None),
        ({"do_sample": False, "temperature": 0.6, "top_k": 5.0}, 0, 5),
        ({"do_sample": "true", "temperature": "0.01", "top_k": "1"}, 0.01, 1),
    ],
)
def test_sampling_defaults_are_those_of_transformers(generation, temperature, top_k):
    for defaults in (read_defaults({"top_k": 7}, generation, None), read_defaults(generation, None, None)):
        filled = defaults.fill(Sampling(seed=0))
        assert (filled.temperature, filled.top_k) == (temperature, top_k)


def test_a_callers_zero_beats_the_default():
    defaults = read_defaults({}, {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.9}, None)
    filled = defaults.fill(Sampling(seed=0, temperature=0.0, top_k=0))
    assert (filled.temperature, filled.top_k, filled.top_p) == (0.0, 0, 0.9)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", "warm"),
        ("temperature", "0,6"),
        ("top_p", 95),
        ("top_k", 1.5),
        ("eos_token_id", "</s>"),
        ("bad_words_ids", [1, 2]),
        ("sequence_bias", [[[1], 2.0]]),
        ("guidance_scale", 3),
    ],
)
def test_a_setting_that_is_unreadable_or_unsupported_is_refused_by_name(name, value):
    with pytest.raises(LoadError, match=rf"generation_config\.json.*{name}"):
        read_defaults({}, {name: value}, None)


@pytest.mark.parametrize(
    ("name", "value"), [("num_beams", 4), ("penalty_alpha", 0.6), ("dola_layers", "low")]
)
def test_a_search_is_refused_until_the_caller_chooses_a_temperature(name, value):
    defaults = read_defaults({}, {name: value}, None)
    with pytest.raises(RequestError, match=f"{name}.*Pass temperature=0"):
        defaults.fill(Sampling(seed=0))
    assert defaults.fill(Sampling(seed=0, temperature=0)).temperature == 0


def test_the_values_that_older_versions_wrote_into_every_config_change_nothing():
    usual = TheirConfig._get_default_generation_params()
    assert reply(usual, [A, END], max_tokens=None, context=30) == ("a" * 28, "length")


# How transformers computes or reports, and what matters only to a beam search or an encoder.
HARMLESS = (
    *("_", "assistant_", "num_assistant_", "output_", "cache_", "transformers_version", "is_assistant"),
    *("use_cache", "use_mtp", "max_cache_len", "compile_config", "disable_compile", "low_memory"),
    *("continuous_batching_config", "prefill_chunk_size", "speculation_type", "target_lookbehind"),
    *("prompt_lookup_num_tokens", "max_matching_ngram_size", "return_dict_in_generate", "pad_token_id"),
    *("num_return_sequences", "renormalize_logits", "remove_invalid_values", "bos_token_id"),
    *("early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty", "decoder_start_token_id"),
)


def test_every_other_setting_that_transformers_has_is_refused():
    for name in vars(TheirConfig()).keys() - {*GenerationConfig.__struct_fields__, *MODEL_OPTIONS}:
        if not name.startswith(HARMLESS):
            with pytest.raises(LoadError, match=name):
                read_defaults({}, {name: 7}, None)


def reply(generation, liking, resumed=(), context=99, **options):
    """The text and the ending after "ab", from a model that always likes tokens in the order of `liking`."""
    logits = np.zeros(300, np.float32)
    logits[liking] = np.arange(len(liking), 0, -1)
    inputs = Inputs(vocabulary_of(None), read_defaults({}, generation, END), context)
    answer = inputs.generate(Generate(TokenIds((A, B)), Sampling(0), **{"max_tokens": 6} | options), resumed)
    begin = answer.generation.begin(0, 0, Probes())
    sampler, outputs = Sampler(np, begin.sampling, begin.prompt, begin.filters), []
    for position in range(1 + len(resumed), context):
        outputs += answer.advance(Sampled(int(sampler.sample(logits, position)[0][0]), 0.0))
        if isinstance(outputs[-1], Finished):
            break
    return "".join(each.text for each in outputs if isinstance(each, Emitted)), outputs[-1].reason


@pytest.mark.parametrize(
    ("generation", "liking", "text", "reason"),
    [
        ({"suppress_tokens": [A, 10**6]}, [A, B], "bbbbbb", "length"),
        ({"begin_suppress_tokens": [A]}, [A, B], "baaaaa", "length"),
        ({"bad_words_ids": [[A], [B, B, B]]}, [A, B, C], "bcbbcb", "length"),
        ({"bad_words_ids": [[END], [B, A]]}, [A, END], "", "stop"),
        ({"no_repeat_ngram_size": 1}, [A, B, C, END], "c", "stop"),
        ({"no_repeat_ngram_size": 2}, [A, B, C, END], "aaca", "stop"),
        ({"min_new_tokens": 3, "min_length": 9}, [END, A], "aaa", "stop"),
        ({"min_length": 4}, [END, A], "aa", "stop"),
    ],
)
def test_banned_tokens_are_passed_over_also_after_a_restart(generation, liking, text, reason):
    for done in range(max(len(text), 1)):
        assert reply(generation, liking, resumed=text[:done].encode()) == (text[done:], reason)


@pytest.mark.parametrize(
    ("generation", "options", "text"),
    [
        ({"max_new_tokens": 3, "max_length": 4}, {"max_tokens": None}, "aaa"),
        ({"max_new_tokens": 3}, {"max_tokens": None, "resumed": [A]}, "aa"),
        ({"max_new_tokens": 3}, {"max_tokens": None, "begun": (B,)}, "baa"),
        ({"max_length": 4}, {"max_tokens": None}, "aa"),
        ({"max_length": 2}, {"max_tokens": None, "context": 5}, "aaa"),
        ({"max_new_tokens": 3}, {"max_tokens": 4}, "aaaa"),
        ({"stop_strings": ["aa"]}, {}, ""),
        ({"stop_strings": "aa"}, {"stop": ("x",)}, "aaaaaa"),
    ],
)
def test_limits_and_stop_strings_count_unless_the_request_has_its_own(generation, options, text):
    assert reply(generation, [A], **options)[0] == text
