"""Text files whose labels stand only in the names of their folders, or in their own."""

from __future__ import annotations

import collections
import re
from collections.abc import Collection, Sequence

from tokenway.core.errors import DataError, brief
from tokenway.sources.options import ReadOptions
from tokenway.sources.readers.finding.formats import FOLDER
from tokenway.sources.readers.finding.splits import split_in
from tokenway.sources.readers.inputs import Input
from tokenway.sources.roles import given_names

_OPPOSITES = {
    "neg": "pos",
    "negative": "positive",
    "bad": "good",
    "spam": "ham",
    "fake": "real",
    "false": "true",
    "no": "yes",
}
_NEGATION = re.compile(r"^(non|not)[-_ ]?")
# Shards, dates, hashes, languages, a dump's AA and AB, and hive folders such as day=1.
_PART = re.compile(
    r"(?i:(part|shard|chunk|batch|vol)\D{0,3}\d+)|(?!class|label).*\d\d.*|[A-Za-z]{2}([-_]\w{2,4})?|.*=.*"
)
_LARGEST_EXAMPLE = 64 << 10  # Bytes, on average. Larger files are books, or shards of a corpus.


def check_no_class_folders(sources: Sequence[Input], options: ReadOptions) -> None:
    """Such as `pos` and `neg`, or any few named folders of short texts that lie side by side."""
    if options.format or given_names([FOLDER], options):
        return
    texts = [source for source in sources if source.format == "text"]
    folders = {source.name.rpartition("/")[0] for source in texts}
    if names := _opposites(folders) or _example_folders(texts, folders):
        remedy = f"If they are, give --field label={FOLDER}; if not, --format text."
        if options.is_by_line:
            remedy += " Each line is then a document, unless you add --split-by file."
        raise DataError(f"the folders {brief(names[0])} and {brief(names[1])} look like their files' classes", remedy)
    if names := _opposites({source.name.removesuffix(".txt") for source in texts}):
        remedy = f"If they are, give each a folder of that name, and --field label={FOLDER}; if not, --format text."
        raise DataError(f"the files {brief(names[0])} and {brief(names[1])} look like their lines' classes", remedy)


def _opposites(paths: Collection[str]) -> tuple[str, ...]:
    """Two names in one folder."""
    lowered = set(map(str.lower, paths))
    for parent, slash, name in sorted(path.rpartition("/") for path in lowered):
        other = _OPPOSITES.get(name) or _NEGATION.sub("", name)
        if other != name and parent + slash + other in lowered:
            return name, other
    return ()


def _example_folders(texts: Sequence[Input], folders: Collection[str]) -> tuple[str, ...]:
    is_manual = any(source.name.endswith(".md") for source in texts)
    if is_manual or sum(source.size for source in texts) > _LARGEST_EXAMPLE * len(texts):
        return ()
    by_parent = collections.defaultdict(list)
    for parent, _, name in sorted(folder.rpartition("/") for folder in folders):
        if name and not _PART.fullmatch(name) and not split_in(name):
            by_parent[parent].append(name)
    return next((tuple(names) for names in by_parent.values() if len(names) > 1), ())
