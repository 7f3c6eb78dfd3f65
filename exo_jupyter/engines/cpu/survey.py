"""Which models the engine accepts. Imports neither Numba nor MLX, and reads no weights."""

from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.checkpoint.folder import GROUP, Checkpoint
from exo_jupyter.engines.cpu.families import read_spec
from exo_jupyter.engines.cpu.loading.packing import companions, stored_shapes
from exo_jupyter.engines.cpu.records import BLOCK, block_bytes
from exo_jupyter.engines.cpu.spec import Spec
from exo_jupyter.engines.cpu.storage import FloatFormat
from exo_jupyter.engines.shard_constraints import dense_split
from exo_jupyter.protocol.model_spec import CacheCost, Dtype, EngineFacts, Structure, Survey, TensorSplit


def survey(checkpoint: Checkpoint, request: Survey) -> tuple[Structure, EngineFacts]:
    """The layers, vocabulary, legal cuts and caches of a model. Raises Unsupported to decline it."""
    spec = accept(checkpoint, request.dtype)
    cuts = tuple(range(1, spec.n_layers))
    structure = Structure(spec.n_layers, spec.vocab, cuts, plain_cuts=cuts)
    per_token = spec.kv_heads * sum(block_bytes(spec.head_dim, request.cache_bits)) // BLOCK
    caches = tuple((CacheCost(per_token, window, block=BLOCK, is_shared=True),) for window in spec.windows)
    tensor_split = _tensor_split(checkpoint, spec) if request.strategy == "tensor" else None
    return structure, EngineFacts(caches, _weight_scale(checkpoint, request.dtype), tensor_split)


def _weight_scale(checkpoint: Checkpoint, dtype: Dtype) -> float:
    """bfloat16 halves the matrices that would be held in float32."""
    infos = [info for info in map(checkpoint.tensors.get, checkpoint.names) if info]
    if dtype != "bfloat16" or checkpoint.bits or checkpoint.config.get("quantization") or not infos:
        return 1.0
    wide = sum(info.nbytes for info in infos if info.dtype == "F32" and len(info.shape) > 1)
    return 1 - wide / 2 / sum(info.nbytes for info in infos)


def _tensor_split(checkpoint: Checkpoint, spec: Spec) -> TensorSplit:
    packed = spec.packings(checkpoint)

    def group(module: str, inputs: int) -> int:
        if checkpoint.bits:
            return 1 if inputs % GROUP else GROUP
        return max(
            (each.group for name, each in packed.items() if name.endswith(f".{module}.weight")), default=1
        )

    return dense_split(
        heads=spec.heads,
        kv_heads=spec.kv_heads,
        head_dim=spec.head_dim,
        mlps=[mlp.inner for mlp in spec.mlps],
        mlp_weights=sum(mlp.matrices * mlp.inner for mlp in spec.mlps) / spec.n_layers,
        output_group=group(spec.layout.output, spec.heads * spec.head_dim),
        down_group=max(group(mlp.down, mlp.inner) for mlp in set(spec.mlps)),
        all_reduces=3 if spec.layout.wide_norms else 2,
    )


def accept(checkpoint: Checkpoint, dtype: Dtype) -> Spec:
    """The model's Spec. Raises Unsupported to decline it."""
    spec = read_spec(checkpoint.description, checkpoint.names)
    packed = spec.packings(checkpoint)
    expected = stored_shapes(spec.shapes(range(spec.n_layers)), packed)
    for name in sorted(checkpoint.names):
        if name not in expected:
            raise Unsupported(f"it has the unfamiliar tensor {name}")
        dtypes = ["U32"] if name in packed else FloatFormat.__members__
        if (info := checkpoint.tensors.get(name)) and info.dtype not in dtypes:
            raise Unsupported(f"its tensor {name} is stored as {info.dtype}")
    for pair in map(companions, packed):
        if len({info.dtype for info in map(checkpoint.tensors.get, pair) if info}) > 1:
            raise Unsupported("its tensors {} and {} have different types".format(*pair))
    if dtype == "float16":
        raise Unsupported("dtype is float16, and the cpu engine computes in float32 or bfloat16")
    return spec
