import pytest

from optaxclip._report.command import main


@pytest.fixture
def shell(capsys):
    def call(*arguments):
        status = main(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return call
