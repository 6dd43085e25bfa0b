"""Static checks of every documentation page."""

import ast
import re
import tomllib
from urllib.parse import unquote, urlsplit

import orjson
import pytest

from tests.docs import command_reference
from tests.docs.command_lines import (
    COMMANDS,
    extract_kbgate_arguments,
    extract_shell_lines,
    find_command_name,
    get_flags,
    validate_arguments,
)
from tests.docs.pages import LINE_LENGTH, PAGES, ROOT, parse_anchors, parse_blocks, parse_code_spans, parse_links

parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def test_command_reference_is_up_to_date():
    is_up_to_date = command_reference.PAGE.read_text("utf-8") == command_reference.render_page()
    assert is_up_to_date, (
        f"docs/commands.md is stale. Run `{command_reference.REGENERATE_COMMAND}` and commit the result."
    )


@pytest.mark.parametrize("name", COMMANDS)
def test_help_text_has_valid_example_of_its_command(name):
    arguments = extract_kbgate_arguments(COMMANDS[name].help.partition("Example: ")[2])
    assert find_command_name(arguments) == name
    validate_arguments(arguments)


@parametrize_pages
def test_commands_parse(page):
    for block in parse_blocks(page):
        for arguments in filter(None, map(extract_kbgate_arguments, extract_shell_lines(block))):
            validate_arguments(arguments)


@pytest.mark.parametrize(
    "line",
    [
        "kbgate fit train.csv",
        "kbgate link 纸月亮",
        "kbgate serve model --port many",
        "cd /srv && .venv/bin/kbgate kb refresh --kb kb.sqlite --quiet >log",
    ],
)
def test_invalid_command_fails_validation(line):
    arguments = extract_kbgate_arguments(line)
    with pytest.raises(Exception, match=r"(?i)unknown command|no such|missing|valid integer"):
        validate_arguments(arguments)


@parametrize_pages
def test_commands_and_options_in_prose_exist(page):
    for span in parse_code_spans(page):
        arguments = span.removeprefix("kbgate ").split()
        name = find_command_name(arguments)
        if re.match(r"(kbgate |kb )+(?!kb\b)[a-z]", span):
            assert name, f"Unknown command: {span}"
        if name or re.match(r"kbgate |--[a-z]", span):
            valid_flags = get_flags(COMMANDS[name]) if name else set().union(*map(get_flags, COMMANDS.values()))
            assert set(re.findall(r"(?<!\S)--[a-z-]+", span)) <= valid_flags, span


@parametrize_pages
def test_python_compiles_and_its_imports_resolve(page):
    for block in parse_blocks(page, "python"):
        compile(block.text, page.name, "exec")
        for node in ast.walk(ast.parse(block.text)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                exec(ast.unparse(node), {})


@parametrize_pages
def test_json_and_toml_are_valid(page):
    for language, loads in (("json", orjson.loads), ("toml", tomllib.loads)):
        for block in parse_blocks(page, language):
            assert loads(block.text)


@parametrize_pages
def test_relative_links_and_anchors_resolve(page):
    broken_links = []
    for link in parse_links(page):
        url = urlsplit(link)
        if url.scheme or url.netloc:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        has_anchor = url.fragment and target.suffix == ".md"
        if not target.exists() or (has_anchor and unquote(url.fragment) not in parse_anchors(target)):
            broken_links.append(link)
    assert broken_links == []


@parametrize_pages
def test_pip_commands_do_not_install_kbgate_from_pypi(page):
    assert re.findall(r"pip install (?:-\S+ )*['\"]?kbgate.*", page.read_text("utf-8")) == []


@pytest.mark.parametrize("page", [page for page in PAGES if page.parent != ROOT], ids=lambda page: page.name)
def test_only_tables_have_long_lines(page):
    lines = page.read_text("utf-8").splitlines()
    assert [line for line in lines if len(line) > LINE_LENGTH and not line.startswith("|")] == []
