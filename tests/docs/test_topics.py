import pytest

from tests.conftest import ROOT
from tests.docs.pages import GUIDES, run_page

PAGES = [path for path in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")] if "```python" in path.read_text()]


@pytest.mark.parametrize("page", sorted({str(path.relative_to(ROOT)) for path in PAGES} - set(GUIDES)))
def test_the_python_examples_of_a_page_run_in_order(page):
    assert "tw" in run_page(page)
