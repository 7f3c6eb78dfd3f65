"""The manual's examples run as they stand, in a real kernel, and its links and tables are true."""

import os
import re
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from exo_jupyter.conformance.checkpoints import write_scripted, write_tokenizer
from exo_jupyter.plugins.registry import find_plugin
from tests.notebook.cells import outputs, succeed
from tests.support import loras
from tests.support.agent import call
from tests.support.jupyter import Server
from tests.support.programs import do_without

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
# What each page's examples print or show only if they work. Those of clusters.md need other machines,
# test_clients.py runs those of clients.md, and engines/tinygrad/test_manual.py that of writing-an-engine.md.
EXPECTED = {
    "README.md": ["The sky", "(9, 5, 5)", "' Paris'"],
    "docs/adapters.md": ["'crew + pirate' with", "is_default=True"],
    "docs/api.md": ["The sky", " Paris"],
    "docs/attribution.md": ["[(9, 6, ", "(10, 7, -"],
    "docs/gradients.md": ["The metric is -", "Head 8.10"],
    "docs/weights.md": ["' Mary' (12, 768)"],
    "docs/caches.md": ["(12, 14, 64) (12, 12, 14)", "[' Qu', 'ill', 'fe', 'ather']", "[0, 1, 2, 7, "],
    "docs/catalog.md": ["smollm2-1.7b", "SmolLM2-135M-Instruct"],
    "docs/chat.md": ["4817", "City(name='Paris', population="],
    "docs/controls.md": [
        "Chosen: Rome",
        "Matched:  1945",
        "Seed 3",
        "Likelier:  Madrid",
        "assistant\nIn one word",
    ],
    "docs/engines.md": ["transformers' own model code", "['cpu', 'mlx']"],
    "docs/formats.md": ["<|im_start|>system", "<tool_call>"],
    "docs/harvest.md": ["(10, 0)", "(18, 768)", "[' Rome', ' Tokyo']", "Strongest examples"],
    "docs/inspecting.md": ["' Mary']", "Mary minus Anna: -3.7", "Mary minus Anna: -0.1"],
    "docs/magics.md": ["scatter", "assistant: The sky"],
    "docs/prompts.md": ["The Nile.<|im_end|>"],
    "docs/reproducing.md": ["tokens: True", "(5, 576)", "['Reply', 'RequestError', 'Reply']", "' Tokyo']"],
    "docs/routes.md": ["Rome"],
    "docs/scripts.md": ["<Server 'jupyter' at ", " Paris"],
    "docs/storage.md": ["localhost · ", "B free"],
    "docs/torch-engine.md": ["[('torch', ", " four, five"],
    "docs/widgets.md": ["Madrid", "30 layers", "Trace"],
}
# In place of LARGE, a scripted model whose reply follows from the last character.
SCRIPTS = {
    "]": ["An", " answer"],
    "S": [call("stock", item="bolts")],
    '"': ['Paris", "population": 2100000}'],  # the schema forces all before it
}
TEMPLATE = (
    "{% for message in messages %}[{{ message.role }}]{{ message.content }}{% endfor %}[assistant]"
    "{% if messages[-1].content.endswith('in stock?') %}S{% endif %}"
)


def write_stand_in(folder):
    write_scripted(folder, SCRIPTS, context=2048)
    write_tokenizer(folder, [piece for script in SCRIPTS.values() for piece in script], TEMPLATE)
    return folder


def write_pirate(folder):
    """The reader's own adapter."""
    base = Path(hf_hub_download(SMALL, "model.safetensors")).parent
    loras.write_peft(folder, base, seed=0, base_model_name_or_path=SMALL)


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def test_no_page_with_examples_is_left_out():
    pages = {str(page.relative_to(ROOT)) for page in PAGES if examples(page)}
    assert pages == {*EXPECTED, "docs/clusters.md", "docs/clients.md", "docs/writing-an-engine.md"}


@pytest.mark.parametrize("name", EXPECTED)
def test_nothing_that_is_expected_is_the_examples_own_input(name):
    """Outputs often repeat their input, so a broken example would show it too."""
    code = re.sub(r"(^|\s)# .*", "", "".join(examples(ROOT / name)))
    assert EXPECTED[name]
    assert [each for each in EXPECTED[name] if each.strip() in code] == []


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("manual")) as server:
        yield server


@pytest.fixture(scope="module")
def kernel(server):
    with server.kernel() as kernel:
        succeed(kernel, "%load_ext exo_jupyter")
        yield kernel


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED)
def test_the_examples_run(name, server, kernel):
    if name == "docs/torch-engine.md" and (lack := find_plugin("torch").lack()):
        do_without(lack.reason)
    succeed(kernel, "%reset -f")
    stand_ins = {"http://localhost:8888/": server.url}
    if LARGE in "".join(examples(ROOT / name)) and not os.environ.get("EXO_JUPYTER_TEST_LARGE"):
        stand_ins[LARGE] = str(write_stand_in(server.root / "stand-in"))
        stand_ins['draft="HuggingFaceTB/SmolLM2-135M-Instruct"'] = f"draft={stand_ins[LARGE]!r}"
    if name == "docs/adapters.md":
        write_pirate(server.root / "pirate")
    shown = ""
    for example in examples(ROOT / name):
        for written, used in stand_ins.items():
            example = example.replace(written, used)
        cell = succeed(kernel, example)
        shown += cell.stdout + "".join(bundle["text/plain"] for bundle in outputs(cell))
    assert [each for each in EXPECTED[name] if each not in shown] == [], shown


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "code", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
    assert page.name == "README.md" or f"({page.relative_to(ROOT)})" in (ROOT / "README.md").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_are_named_exist(page):
    named = re.findall(r"`(\w+/[\w/]+\.(?:py|ts|tsx|mjs))`", page.read_text())
    assert [
        name for name in named if not any((top / name).exists() for top in (ROOT, ROOT / "exo_jupyter"))
    ] == []


def test_every_make_target_that_is_named_has_a_recipe():
    named = {target for page in PAGES for target in re.findall(r"`make ([\w-]+)", page.read_text())}
    recipes = re.findall(r"^([\w-]+):.*\n\t", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert named - set(recipes) == set()
