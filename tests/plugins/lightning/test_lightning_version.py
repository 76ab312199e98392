"""The adapter relies on private methods, so its page and metadata name the version under test."""

from importlib.metadata import requires, version

from packaging.requirements import Requirement

from support.pages import DOCS


def test_the_page_and_the_requirement_match_the_installed_lightning():
    installed = version("lightning")
    assert f"lightning {installed}" in (DOCS / "plugins/lightning.md").read_text()
    needs = {each.name: each for each in map(Requirement, requires("core-plugin-lightning"))}
    assert installed in needs["lightning"].specifier
