"""Foreign text stays text."""

import html

import pytest
from markdown_it import MarkdownIt

from hf_specsample.tools.text.escaping import code_span, one_line, printable
from hf_specsample.tools.text.tables import aligned, markdown


@pytest.mark.parametrize("character", ["\x1b", "\x07", "\x08", "\x7f", "\x9b", "\u202e", "\u2066", "\ud83d"], ids=ascii)
def test_nothing_can_steer_a_terminal(character):
    assert printable(f"a{character}b") == one_line(f"a{character}b") == "a\N{REPLACEMENT CHARACTER}b"


def test_ordinary_text_is_kept_and_a_name_cannot_start_a_line():
    assert printable("é\t猫\r\n👩\u200d💻") == "é\t猫\n👩\u200d💻"
    assert one_line("a\r\nerror: b\u2028c") == "a error: b c"


@pytest.mark.parametrize("name", ["plain", "a`<img src=x>`b", "`", "``[a](b)`", "a\n\n# b", "a\\"])
def test_a_name_is_one_piece_of_code_in_markdown(name):
    assert MarkdownIt().render(code_span(name)) == f"<p><code>{html.escape(one_line(name))}</code></p>\n"


def test_a_table_reads_no_markup_and_lines_up_wide_characters():
    rows = [["[/b]", ":smile:"], ["猫猫猫", "[red]1"], ["\x1b[2J", "2"]]
    assert aligned(rows).splitlines() == [
        "[/b]    :smile:",
        "猫猫猫   [red]1",
        "\N{REPLACEMENT CHARACTER}[2J          2",
    ]


def test_a_table_is_whole_and_plain_whatever_the_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert aligned([["a" * 200, "b"], ["c", "d"]]) == f"{'a' * 200}  b\n{'c':200}  d"


def test_a_markdown_table_renders_as_one():
    rendered = MarkdownIt().enable("table").render(markdown([["", "after"], ["overlap", "0.5"]]))
    assert "<th>after</th>" in rendered and "<td>0.5</td>" in rendered
