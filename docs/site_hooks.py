"""What MkDocs adds to the pages: the commands' help, and the files outside docs/ that the pages link to."""

import json
import posixpath
import re
from pathlib import Path

import typer
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

from milepost.cli import app

PROJECT = Path(__file__).parents[1]
COMMANDS_MARK = "<!-- The help of each command goes here. -->"
LINK_TARGET = re.compile(r"(?<=\]\()([\w./-]+)(?=[#)])")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Give the changelog, and each script or notebook that a page links to, a page in the site."""
    outside = {"CHANGELOG.md"}
    for file in files.documentation_pages():
        for target in LINK_TARGET.findall(file.content_string):
            outside.add(_linked_path(f"docs/{file.src_uri}", target))
    for path in sorted(outside):
        if path.startswith("docs/") or not (PROJECT / path).is_file():
            continue  # MkDocs reports a link that leads nowhere.
        content = _as_markdown(path)
        files.append(File.generated(config, _site_path(path), content=content, inclusion=InclusionLevel.NOT_IN_NAV))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Links are written for the repository, where docs/ is a subfolder. In the site it is the top."""
    place = page.file.src_uri
    source = f"docs/{place}"
    if page.file.generated_by is not None:
        source = place

    def relink(match: re.Match[str]) -> str:
        target = _site_path(_linked_path(source, match[1]))
        if files.get_file_from_path(target) is None:
            return match[1]
        return posixpath.relpath(target, posixpath.dirname(place) or ".")

    return LINK_TARGET.sub(relink, markdown).replace(COMMANDS_MARK, commands_help())


def _linked_path(source: str, target: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(source), target))


def _site_path(path: str) -> str:
    if path.startswith("docs/") or path.endswith(".md"):
        return path.removeprefix("docs/")
    return f"{path}.md"


def _as_markdown(path: str) -> str:
    file = PROJECT / path
    text = file.read_text()
    if file.suffix == ".md":
        return text
    if file.suffix == ".ipynb":
        return "\n\n".join(_cell_as_markdown(cell) for cell in json.loads(text)["cells"])
    return f"# {path}\n\n````{file.suffix.lstrip('.')}\n{text}````\n"


def _cell_as_markdown(cell: dict) -> str:
    source = "".join(cell["source"])
    if cell["cell_type"] == "markdown":
        return source
    parts = [f"```python\n{source}\n```"]
    for output in cell["outputs"]:
        data = output.get("data", {})
        if "image/png" in data:
            picture = "".join(data["image/png"]).replace("\n", "")
            parts.append(f"![The cell's picture](data:image/png;base64,{picture})")
        else:
            text = "".join(output.get("text") or data["text/plain"]).rstrip()
            parts.append(f"```text\n{text}\n```")
    return "\n\n".join(parts)


def commands_help() -> str:
    """What `--help` says of each command. Typer's own Markdown shows Python types, and loses `*` and `<` to markup."""
    lines = []
    for name, command in typer.main.get_command(app).commands.items():
        context = typer.Context(command, info_name=f"milepost {name}")
        usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
        lines += [f"## milepost {name}", "", _escaped(command.help), "", "```text", usage, "```", ""]
        lines += ["| argument | meaning |", "|---|---|"]
        for parameter in command.params:
            record = parameter.get_help_record(context)
            if record is None:  # It is hidden.
                continue
            spelling, meaning = record
            if parameter.param_type_name == "argument":
                spelling = parameter.metavar
            lines.append(f"| `{spelling}` | {_escaped(meaning)} |")
        lines.append("")
    return "\n".join(lines)


def _escaped(text: str) -> str:
    """Plain text as Markdown, with its flags as code."""
    text = re.sub(r"([*\[\]|])", r"\\\1", text).replace("<", "&lt;")
    return re.sub(r"(?<![\w`])(?<!ls )--[a-z-]+", r"`\g<0>`", text)
