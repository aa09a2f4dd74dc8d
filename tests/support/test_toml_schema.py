import pytest

from hoistcheck.support.errors import InputError
from hoistcheck.support.toml_schema import Table, read_table


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version =\xa01", "at a no-break space in"),
        ("version = 1\nname = \u201cw\u201d", "line 2.*at a left double quotation mark"),
        ("```toml\nversion = 1", "in '```toml'"),
        ("version = ", "end of document"),
    ],
)
def test_a_syntax_error_shows_its_cause(tmp_path, text, message):
    (tmp_path / "f").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        read_table(tmp_path / "f", "policy", Table, 1)
