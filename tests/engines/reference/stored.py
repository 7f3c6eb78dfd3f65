"""What the sweep has recorded: transformers' logits for some checkpoints, and each model type's verdict."""

import json
import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from exo_jupyter.engines.checkpoint.description import describe
from exo_jupyter.engines.cpu import families
from tests.engines.mlx.architectures import CONFIGS
from tests.engines.reference import tiny

REFERENCES = Path(__file__).with_name("logits.npz")
VERDICTS = {name: Path(__file__).with_name(f"verdicts_{name}.json") for name in ("mlx", "torch")}
PAGE = Path(__file__).parents[3] / "docs/architectures.md"
COLUMNS = slice(None, None, 8)


def entries(name, config, shapes, reference, chunks):
    """LongRoPE's context ends before the tokens do."""
    length = min(sum(chunks), describe(config).context or sum(chunks))
    model = json.dumps({"config": config, "shapes": shapes, "chunks": chunks})
    return {name: reference(length)[:, COLUMNS], f"{name} model": np.frombuffer(model.encode(), np.uint8)}


def names():
    return [name for name in np.load(REFERENCES) if not name.endswith(" model")]


def checkpoint(name, folder, **options):
    """Writes it. Returns its config, the sizes of its chunks, and transformers' logits in `COLUMNS`."""
    references = np.load(REFERENCES)
    model = json.loads(references[f"{name} model"].tobytes())
    tiny.write(folder, model["config"], model["shapes"], **options)
    return model["config"], model["chunks"], references[name]


def verdicts(engine="mlx"):
    return {name: tiny.Verdict(*each) for name, each in json.loads(VERDICTS[engine].read_text()).items()}


def page_with_table():
    page = PAGE.read_text()
    for title, rows in {"Against transformers": _rows_of_mlx(), "On `torch`": _rows_of_torch()}.items():
        heading = f"| {title} | `model_type` |\n|---|---|\n"
        table = heading + "".join(f"| {verdict} | {', '.join(sorted(kinds))} |\n" for verdict, kinds in rows)
        page, count = re.subn(rf"{re.escape(heading)}(\|.*\n)*", table.replace("\\", r"\\"), page)
        assert count == 1
    return page


def _rows_of_mlx():
    found = verdicts()
    right = {name for name, verdict in found.items() if verdict.outcome == "right"}
    unchecked = {name.partition("+")[0] for name in CONFIGS} - found.keys()
    return [
        ("Right on `cpu` and `mlx`", right & {*families.MODEL_TYPES}),
        ("Right on `mlx`", right - {*families.MODEL_TYPES}),
        *((f"Refused: {_reason(found[name].detail)}", [name]) for name in sorted(found.keys() - right)),
        ("No such check: they run on `mlx` as mlx-lm reads them", unchecked),
    ]


def _rows_of_torch():
    rows = defaultdict(list)
    for name, (outcome, detail) in verdicts("torch").items():
        verdict = "Right, on one rank" if detail else "Right, also in a pipeline"
        reason = re.split(r" \(|\. ", detail)[0]
        rows[verdict if outcome == "right" else f"Refused: {reason[:1].lower()}{reason[1:]}"].append(name)
    return sorted(rows.items(), key=lambda row: (row[0].startswith("Refused"), row[0]))


def _reason(message):
    return re.sub(r"^The mlx engine cannot run .*?: |\. (It would not|Run this).*", "", message)
