"""Refuses what users give in the place of a checkpoint, with the commands that make one of it."""

import os
import re
import shlex
from collections.abc import Collection
from pathlib import Path

from exo_jupyter.config.adapter_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PICKLED_ADAPTER, adapter_files
from exo_jupyter.protocol.errors import LoadError

_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_LFS_POINTER = b"version https://git-lfs."
_HUB_URL = re.compile(
    r"(?:(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/|hf://)(?:models/)?"
    r"(?P<id>[\w.-]+(?:/(?!(?:tree|blob|resolve)/)[\w.-]+)?)"
    r"(?:/(?:tree|blob|resolve|commit)/(?P<revision>[\w.-]+))?"
)

# Programs for `python -c`. None saves a tokenizer.json again: transformers would change its rules.
_RESAVE = (
    "import sys, transformers as t; "
    "t.AutoModelForCausalLM.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[1])"
)
_RESAVE_ADAPTER = (
    "import sys, torch, safetensors.torch as s; old, new = sys.argv[1:]; "
    "tensors = torch.load(old, 'cpu', weights_only=True); "
    "s.save_file({name: each.contiguous().clone() for name, each in tensors.items()}, new)"
)
_FROM_GGUF = (
    "import sys, transformers as t; folder, file, out = sys.argv[1:]; "
    "t.AutoTokenizer.from_pretrained(folder, gguf_file=file).save_pretrained(out); "
    "t.AutoModelForCausalLM.from_pretrained(folder, gguf_file=file, "
    "quantization_config=t.GgufConfig(dequantize=True)).save_pretrained(out)"
)


def pickled(names: Collection[str]) -> str | None:
    """The PyTorch weights among `names` that transformers would read."""
    return next((name for name in _PICKLES if name in names), None)


def refuse_unreadable_adapter(source: str, names: Collection[str], revision: str | None) -> None:
    """Weights beside such an adapter are its base: running them would give the model before its tuning."""
    if ADAPTER_CONFIG not in names or adapter_files(names):
        return
    if PICKLED_ADAPTER in names:
        folder, steps = _at_hand(source, revision)
        files = f"{folder}/{PICKLED_ADAPTER} {folder}/{ADAPTER_WEIGHTS[0]}"
        steps += ["pip install torch", f'python -c "{_RESAVE_ADAPTER}" {files}']
        raise LoadError(
            f"{source} has its adapter only as a PyTorch pickle ({PICKLED_ADAPTER}), which can run code and "
            f"is never opened here. If you trust it, add safetensors weights, then load {folder}."
            + _commands(steps)
        )
    if "config.json" not in names:
        raise LoadError(
            f"{source} has an {ADAPTER_CONFIG}, but no {' or '.join(ADAPTER_WEIGHTS)}. Give the folder in "
            "which the training saved both."
        )


def no_weights(source: str, names: Collection[str], revision: str | None) -> LoadError:
    """The error for a folder or repository without weights that can be read."""
    folder, steps = _at_hand(source, revision)
    if name := pickled(names):
        steps += ["pip install torch", f'python -c "{_RESAVE}" {folder}']
        return LoadError(
            f"{source} has its weights only as a PyTorch pickle ({name}), which can run code and is never "
            f"opened here. If you trust it, add safetensors weights, then load {folder}.{_commands(steps)}"
        )
    if ggufs := sorted(name for name in names if name.endswith(".gguf")):
        return gguf(source, next((name for name in ggufs if "mmproj" not in name), ggufs[0]), revision)
    others = r".*\.(safetensors|bin|pt|pth|ckpt|npz|h5|msgpack|onnx)"
    found = ", ".join(sorted(name for name in names if re.fullmatch(others, name))[:3])
    only = f", only {found}" if found else ""
    config = "" if "config.json" in names else "no config.json, and "
    return LoadError(
        f"{source} has {config}no model.safetensors or model.safetensors.index.json{only}. Only safetensors "
        "weights are read, as transformers' save_pretrained and mlx-lm write them. Give the folder or "
        "repository that holds those and config.json."
    )


def gguf(source: str, name: str, revision: str | None = None) -> LoadError:
    """The error for the GGUF file `name` in the folder or repository `source`."""
    folder, steps = _at_hand(source, revision, name)
    command = f'python -c "{_FROM_GGUF}" {folder} {shlex.quote(name)} converted'
    return LoadError(
        f"{name} in {source} is in llama.cpp's GGUF format, which is not read. Load the model that it was "
        "made from, with bits=4 or bits=8 to keep it small. Or unpack it, then load the folder 'converted'."
        + _commands([*steps, "pip install torch gguf accelerate", command])
    )


def refuse_lfs_pointer(path: Path) -> None:
    """Refuses the few lines that git leaves in the place of a large file, if Git LFS is missing."""
    with path.open("rb") as stream:
        if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
            steps = [f"cd {shlex.quote(str(path.parent))}", "git lfs install --local", "git lfs pull"]
            raise LoadError(
                f"{path} is a Git LFS pointer, not the file itself. Load the model by its Hub id, or install "
                f"Git LFS and fetch the files.{_commands(steps)}"
            )


def refuse_hub_url(text: str) -> None:
    if found := _HUB_URL.match(text):
        revision = "" if found["revision"] in (None, "main") else f", with revision={found['revision']!r}"
        hub_id = found["id"].removesuffix(".git")
        raise LoadError(f"{text} is a web address. Give the model's Hub id: {hub_id!r}{revision}.")


def _at_hand(source: str, revision: str | None, *only: str) -> tuple[str, list[str]]:
    """A folder with the files of `source`, quoted for the shell, and the commands that fill it."""
    if os.path.isabs(source):
        return shlex.quote(source), []
    # Each revision has its own folder: weights that were converted from another would be read first.
    folder = f"./{Path(source).name}" + (f"-{revision.replace('/', '-')}" if revision else "")
    pinned = ["--revision", revision] if revision else []
    download = shlex.join(["hf", "download", source, *only, *pinned, "--local-dir", folder])
    return shlex.quote(folder), [download]


def _commands(steps: list[str]) -> str:
    return " &&".join(f"\n    {step}" for step in steps)
