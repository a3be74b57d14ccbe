"""The README, the docs, the examples and the recipes work as written. Tiny models stand in for those of the hub."""

import re
import runpy
import shlex
import sys
from pathlib import Path
from unittest import mock

import pytest

from mpt import load_config
from mpt.cli.keyed import read_settings
from mpt.config.schema import schema_keys
from mpt.config.settings import RECIPES, recipe_names
from mpt.models.families import FAMILIES
from tests.generation.serving import serving
from tests.tiny import read_rows, save_model
from tools.write_key_reference import PAGE, page, schemas

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# tests/test_tutorials.py runs the code of these.
TUTORIALS = sorted((ROOT / "docs" / "tutorials").glob("*.md"))
HUB_MODEL = re.compile(r"distilbert/distilgpt2|openai-community/gpt2|HuggingFaceTB/SmolLM2-135M-Instruct")
COMMAND = re.compile(r"(?:^|[ `])mpt (\w+) ([^`\n|&#]*)", re.MULTILINE)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), max_position_embeddings=1024)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def blocks(path, language):
    return re.findall(rf"^```{language}\n(.*?)^```", path.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("path", [path for path in PAGES if blocks(path, "python")], ids=lambda path: path.name)
def test_python_blocks_run(path, model):
    code = [HUB_MODEL.sub(model, block) for block in blocks(path, "python")]
    if address := re.search(r"http://127\.0\.0\.1:\d+", code[0]):
        # The page's later blocks go on with the first one's client.
        with serving(model, f"data.chat_template={RECIPES / 'chatml_tools.jinja'}") as server:
            run_block("".join(code).replace(address[0], server.url))
    else:
        for block in code:
            run_block(block)


def run_block(code):
    scope = {}
    exec(code, scope)
    assert scope.keys() - {"__builtins__"}


@pytest.mark.parametrize("path", PAGES + TUTORIALS, ids=lambda path: path.name)
def test_commands_and_keys_exist(path):
    text, known = path.read_text().replace("\\\n", ""), schemas()
    for command, arguments in COMMAND.findall(text):
        words = (
            [word for word in shlex.split(arguments) if "=" in word or word in recipe_names()]
            if "=" in arguments
            else []
        )
        if command in known and words:
            assert isinstance(read_settings(words, known[command]), known[command])
    keys = {key for schema in known.values() for key in schema_keys(schema)}
    sections = "|".join({key.partition(".")[0] for key in keys if "." in key})
    for key in re.findall(rf"`((?:{sections})\.[a-z_0-9]+)[`=]", text):
        assert key in keys or key.endswith((".jsonl", ".safetensors")) or path.name == "migrating.md", key


def prose(path):
    return re.sub(r"^```.*?^```", "", path.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(path):
    """The anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_and_their_anchors_exist():
    broken = []
    for path in [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(path)):
            target = path.parent / file if file else path
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{path.name} links to {file}#{anchor}")
    assert broken == []


def test_the_tools_that_the_docs_and_ci_run_exist():
    text = "".join(path.read_text() for path in [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / ".ci/run"])
    for module in re.findall(r"-m (tools[\w.]*\w)", text):
        path = ROOT / module.replace(".", "/")
        assert path.with_suffix(".py").exists() or (path / "__main__.py").exists(), module
    for file in re.findall(r"\btools/[\w/]+\.\w+", text):
        assert (ROOT / file).exists(), file


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    linked = {index.parent / link for link in re.findall(r"\]\(([^)#]+)", index.read_text())}
    assert set(index.parent.rglob("*.md")) - linked == {index}


def test_the_key_reference_is_current():
    assert PAGE.read_text() == page(), "Run python -m tools.write_key_reference"


@pytest.mark.parametrize("name", recipe_names())
def test_recipes_load_with_the_command_in_their_first_line(name):
    text = (RECIPES / f"{name}.yaml").read_text()
    command, recipe = re.match(r"# .*?mpt (\w+) (\w+)", text).groups()
    assert recipe == name
    assert load_config(name, schema=schemas()[command]).output.startswith("runs/")
    assert all((RECIPES / file).exists() for file in re.findall(r"\$\{here\}/([\w.]+)", text))


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("ppo", "The model is in runs/dogs/hf"),
        ("custom_loss", "mean weight 1.000"),
        ("custom_engine", "step 2/2"),
        ("own_model", r"step 20: loss [23]\."),
        ("new_family", "logits match"),
    ],
)
def test_examples_run(name, printed, model, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, f"model.path={model}", "train.steps=2", "train.precision=fp32"])
    with mock.patch.dict(FAMILIES):
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert re.search(printed, capsys.readouterr().out)


@pytest.mark.slow
def test_ppo_finds_shortest_paths_from_random_walks(tmp_path):
    runpy.run_path(str(ROOT / "examples" / "random_walks.py"))["main"](tmp_path)
    scores = [row["eval/reward"] for row in read_rows(tmp_path / "ppo" / "eval.jsonl")]
    assert scores[0] < 0.8
    assert scores[-1] >= 0.95
