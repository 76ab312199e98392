import re
from importlib.metadata import requires, version

from support.pages import DOCS


def test_the_version_said_to_be_tested_is_the_one_that_the_tests_run():
    installed = re.match(r"\d+\.\d+", version("transformers"))[0]
    compat = DOCS.parent / "plugins/transformers/src/traincore_transformers/_compat.py"
    assert f'TESTED_VERSION = "{installed}"' in compat.read_text()
    assert f"transformers {installed}" in (DOCS / "plugins/transformers.md").read_text()
    assert f"transformers<6,>={installed}" in requires("core-plugin-transformers")
