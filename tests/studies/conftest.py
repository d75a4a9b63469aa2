import pytest

from helpers import RESULTS, ROOT


@pytest.fixture
def check_tables(capsys, monkeypatch):
    """Runs a script on its saved results. Its page or the manual must hold all that it prints."""
    monkeypatch.delattr("multiprocessing.get_context")  # No run may be missing.

    def check(script, *options):
        pages = (
            RESULTS / f"{script.__name__.removeprefix('studies.')}.md",
            ROOT / "docs/evidence.md",
        )
        script.main(["--results", str(pages[0].with_suffix(".jsonl")), *options])
        for block in capsys.readouterr().out.split("\n\n"):
            assert any(block.strip() in page.read_text() for page in pages), block

    return check
