import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if "```python" in page.read_text("utf-8")
]
LEVELS = {"core": 0, "layers": 1, "losses": 1, "labels": 1, "training": 2, "io": 3, "unsup": 4, "cli": 5}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    assert blocks
    exec(compile("\n".join(blocks), page.name, "exec"), {"__name__": "example"})


def test_imports_run_one_way():
    package = ROOT / "src" / "sennit"
    upwards = [
        (str(file), node.module)
        for file in package.rglob("*.py")
        if (folder := file.relative_to(package).parts[0].removesuffix(".py")) in LEVELS
        for node in ast.walk(ast.parse(file.read_text("utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("sennit.")
        if LEVELS[node.module.split(".")[1]] > LEVELS[folder]
    ]
    assert upwards == []
