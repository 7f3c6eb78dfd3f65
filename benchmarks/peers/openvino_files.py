"""Converts a checkpoint for OpenVINO, as its own tools do. It runs in the peers' environment."""

import shutil
from pathlib import Path

import nncf
import openvino
from optimum.exporters.openvino import main_export
from optimum.intel import OVConfig

_MODEL = "openvino_model.xml"
# By default the embedding and the head would keep 8 bits of their own, and be slower than ours at 4.
_COMPRESSIONS = {
    8: {"mode": nncf.CompressWeightsMode.INT8_ASYM},
    4: {"mode": nncf.CompressWeightsMode.INT4_ASYM, "group_size": 64, "all_layers": True},
}


def export(checkpoint: Path, folder: Path) -> None:
    main_export(str(checkpoint), folder, "text-generation-with-past", ov_config=OVConfig(dtype="fp16"))


def compress(exported: Path, folder: Path, bits: int) -> None:
    shutil.copytree(exported, folder, ignore=shutil.ignore_patterns("openvino_model.*"), dirs_exist_ok=True)
    model = nncf.compress_weights(openvino.Core().read_model(exported / _MODEL), **_COMPRESSIONS[bits])
    # A quantised export has no such option, and so gets the default cache of 8 bits.
    options = model.get_rt_info("runtime_options").value
    del options["KV_CACHE_PRECISION"]
    model.set_rt_info(options, "runtime_options")
    openvino.save_model(model, folder / _MODEL, compress_to_fp16=False)
