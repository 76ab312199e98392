"""Every public name and member has a docstring, and docs/api.md shows them."""

from dataclasses import dataclass

import traincore
from support import api_reference


def test_every_public_name_and_member_has_a_docstring():
    assert not api_reference.undocumented(), "Write one for each. A field's goes on the next line."


def test_the_page_is_up_to_date():
    is_current = api_reference.PAGE.read_text() == api_reference.render()
    assert is_current, "Run: make docs"


def bare_function():
    pass


@dataclass
class _Base:
    inherited: int


@dataclass
class BareClass(_Base):
    field: int
    described: int
    """This one has a docstring."""
    explained: int = traincore.option(1, help="This one has help.")

    def __init__(self):
        self.attribute, self._private = 1, 2

    @property
    def size(self) -> int:
        return 1

    def method(self):
        pass

    @traincore.hookimpl
    def open_sink(self):
        pass


def test_each_kind_of_missing_docstring_is_noticed(monkeypatch):
    monkeypatch.setattr(api_reference, "PACKAGE", __name__)
    things = {"bare_function": bare_function, "BareClass": BareClass}
    monkeypatch.setattr(api_reference, "public_names", lambda: things)
    members = ("inherited", "field", "attribute", "size", "method")
    assert api_reference.undocumented() == [*things, *(f"BareClass.{name}" for name in members)]
