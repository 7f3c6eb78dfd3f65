"""What a tensor is for, going by its name."""

import re

# The matrix that makes the logits, and its bias. Some heads have more, which tying leaves as it is.
HEAD = re.compile(
    r"""(^|\.) (lm_head | embed_out | output | head | unembed | output_projection | proj_out) \.
        (?! dense\. | (layer_)?norm\. | logit_scale )""",
    re.VERBOSE,
)
EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|tok_embeddings|word_embeddings|embed_in|embeddings?)\.")
FINAL_NORM = re.compile(r"(^|\.)(norm|ln_f|norm_f|final_layernorm|final_layer_norm)\.")
ROUTER = re.compile(r"\.(gate|router|router\.layer)\.weight$")  # it chooses among experts
ROUTED = re.compile(r"\.(experts|switch_mlp|block_sparse_moe\.(in|out)put_linear)\.")  # an expert's

_LAYER = re.compile(r"(?:^|\.)(?:layers|h|blocks|(?<=encoder\.)layer)\.(\d+)\.")
# The only kinds that are passed over. None can change the text.
_SPARE = re.compile(
    r"""
    # towers for pictures and sound, and what joins them to the decoder
      (^|\.) ( visual | (vision|audio)_\w+ | embed_(vision|audio) | vit_\w+ | perception_emb_norm
             | multi_modal_projector | mm_projector | patch_merge_mlp | image_newline
             | connector | vqmodel | (image|video)_tower | embed_tokens_extend ) (\.|$)
    | ^(vision|aligner)\. | ^image_ | \.gate\.bias_vl$
    # heads that predict further tokens, or a reward
    | (^|\.) (mtp\w* | v_head) \.
    # buffers that older checkpoints hold, and that are computed anew
    | \.inv_freq$ | \.(attn|attention)\.(bias|masked_bias)$ | ^transformer\.bias$
    """,
    re.VERBOSE,
)


def layer_of(tensor_name: str) -> int | None:
    """The layer that a tensor's name places it in, if any."""
    found = _LAYER.search(tensor_name)
    return int(found[1]) if found else None


def name_in_layer(tensor_name: str) -> str:
    return _LAYER.split(tensor_name, maxsplit=1)[-1]


def is_head_matrix(name: str) -> bool:
    """Whether a tied model takes the embedding in its place."""
    return bool(HEAD.search(name)) and not name.endswith(".bias")


def is_spare(name: str) -> bool:
    return bool(_SPARE.search(name))
