import pytest
from playwright.sync_api import expect

import milepost
from milepost.cli import main
from tests.support.processes import wait_until


def command(*arguments):
    with pytest.raises(SystemExit, match="0"):
        main([str(argument) for argument in arguments])


@pytest.mark.soak
def test_what_is_typed_in_omniboard_and_in_a_shell_are_the_same_labels(board, page, tmp_path):
    root = tmp_path / "runs"
    for name in ("removed", "a"):
        with milepost.start(name, {"tags": ["given"]}, root=root, notes="first") as run:
            list(run.steps(1))
    shown = board().ready()
    command("rm", "removed", "--yes", "--root", root)
    wait_until(lambda: list(milepost.open(shown.database)) == ["a"])
    page.goto(shown.url)
    row = page.locator(".public_fixedDataTable_bodyRow").first
    expect(row).to_contain_text("given", timeout=30_000)

    tags = row.locator("input[id^=react-select]")
    with page.expect_response(lambda answer: answer.request.method == "PUT"):
        tags.press("Backspace")
    tags.fill("typed")
    tags.press("Enter")
    row.get_by_text("first").click()
    row.locator("textarea").fill("from the browser")
    with page.expect_response(lambda answer: answer.request.method == "PUT"):
        row.locator(".editable-submit").click()
    run = milepost.open(root)["a"]
    wait_until(lambda: (run.tags, run.notes) == (["typed"], "from the browser"))

    # The page has seen none of this.
    command("tag", "a", "shell", "--root", root)
    command("tag", "a", "typed", "--remove", "--root", root)
    command("note", "a", "from the shell", "--root", root)
    mirrored = milepost.open(shown.database)["a"]
    wait_until(lambda: (mirrored.tags, mirrored.notes) == (["shell"], "from the shell"))
    tags.fill("late")
    with page.expect_response(lambda answer: answer.request.method == "PUT"):
        tags.press("Enter")
    row.get_by_text("from the browser").click()
    row.locator("textarea").fill("again")
    row.locator(".editable-submit").click()
    wait_until(lambda: (run.tags, run.notes) == (["shell", "late"], "from the shell\n\nagain"))

    command("mv", "a", "renamed", "--root", root)
    wait_until(lambda: list(milepost.open(shown.database)) == ["renamed"])
    page.reload()
    for text in ("renamed", "shelllate", "from the shell"):
        expect(row).to_contain_text(text, timeout=30_000)
