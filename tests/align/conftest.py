import sys

import pytest

from pullback.cli import main


@pytest.fixture
def command(monkeypatch, capsys, threads):
    """Runs `pullback` in this process. It gives the exit status or message, and the output."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["pullback", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, capsys.readouterr()

    return run
