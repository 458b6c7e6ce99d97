"""What MkDocs needs to build the manual from pages that are written to be read on a git host."""

import json
import re
from pathlib import Path

from click.testing import CliRunner
from mkdocs.structure.files import File, Files

from tokenway.cli.main import app

ROOT = Path(__file__).parent.parent
PUBLISHED = ["*.md", "LICENSE", "docs/**/*.*", "examples/*.*"]
LISTED_NAME = re.compile(r"^\| `tw\.([\w.]+)` \|", re.MULTILINE)
LISTED_COMMAND = re.compile(r"^\| `tokenway (\w+)` \|", re.MULTILINE)
LISTED_CLASS = re.compile(r"^\| `([A-Z]\w+)` \|", re.MULTILINE)
# Classes that users meet but never import: each one's module, and the methods that are meant for users.
CLASSES = {
    "LoaderOptions": ("batching.loader", []),
    "OrderOptions": ("batching.order.order", []),
    "CollateOptions": ("batching.collate.options", []),
    "BatchOptions": ("batching.collate.options", []),
    "ShapeOptions": ("batching.collate.options", []),
    "EngineOptions": ("integrations.transformers.engine.engine", []),
    "View": ("views.view", ["tokens", "set_epoch"]),
    "Pack": ("views.pack", ["members"]),
    "Mix": ("views.mix", ["table", "sources_of"]),
    "Masked": ("views.subset", ["left_out"]),
    "Decontaminated": ("jobs.curate.decontaminate", []),
    "TracedRow": ("batching.order.trace", ["read"]),
    "Origin": ("batching.order.trace", []),
    "Isolation": ("integrations.isolation", []),
    "Converted": ("jobs.convert.convert", []),
    "Exported": ("jobs.export.export", []),
    "Summary": ("jobs.generate.from_file", []),
}


def on_files(files, config):
    """Lays the site out like the repository, so that one relative link works in both."""
    theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = sorted(path.relative_to(ROOT).as_posix() for pattern in PUBLISHED for path in ROOT.glob(pattern))
    return Files([*theme, *(File(path, str(ROOT), config.site_dir, config.use_directory_urls) for path in paths)])


def on_page_markdown(markdown, page, config, files):
    if page.file.src_uri == "docs/api.md":
        return with_docstrings(markdown)
    if page.file.src_uri == "docs/commands.md":
        return with_help(markdown)
    # In a table's code, a git host needs a backslash before a bar, and MkDocs would show it.
    return re.sub(r"^\|.*", lambda row: row[0].replace("\\|", "|"), markdown, flags=re.MULTILINE)


def with_docstrings(markdown):
    """Follows each table of names with their docstrings."""
    sections = []
    for section in re.split(r"^(?=## )", markdown, flags=re.MULTILINE):
        sections.append(LISTED_NAME.sub(r"| [`tw.\1`][tokenway.\1] |", section))
        sections += [f"::: tokenway.{name}\n" for name in LISTED_NAME.findall(section)]
        for name in LISTED_CLASS.findall(section):
            module, members = CLASSES[name]
            options = json.dumps({"members": members, "inherited_members": False})
            sections.append(f"::: tokenway.{module}.{name}\n    options: {options}\n")
    return "\n".join(sections)


def with_help(markdown):
    """Follows the table of commands with what each prints for `--help`."""
    sections = [LISTED_COMMAND.sub(r"| [`tokenway \1`](#\1) |", markdown)]
    for name in LISTED_COMMAND.findall(markdown):
        result = CliRunner().invoke(app, [name, "--help"], prog_name="tokenway", catch_exceptions=False)
        sections.append(f"## {name}\n\n```text\n{result.output}```\n")
    return "\n".join(sections)
