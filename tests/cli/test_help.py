"""What the command says of itself."""

import tilewright as tw
from tilewright.cli import application


def test_version(command):
    assert command("--version") == (0, f"tilewright {tw.__version__}\n", "")


def test_no_summary_is_cut_off(command):
    text = " ".join(command("--help").stdout.split())
    for each in application().registered_commands:
        assert f"{each.name} {each.callback.__doc__.splitlines()[0]}" in text
