"""The code in the README and the API page runs, and the manual's links lead somewhere."""

import re
from pathlib import Path

import pytest

import jax_nvfp4

ROOT = Path(__file__).parents[1]


@pytest.mark.usefixtures("optimized")  # as users run it
@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_the_code_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    exec(compile("\n".join(blocks), page, "exec"), {})


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"(?s)```.*?```", "", page.read_text())
    ):
        path = page.parent / target if target else page
        if target.startswith("../jax_nvfp4/"):  # the tests of a wheel have no source folder
            path = Path(jax_nvfp4.__file__).parents[1] / target.removeprefix("../")
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
