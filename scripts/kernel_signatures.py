"""python -m scripts.kernel_signatures [--check]

Lists for `tokenway compile` each kernel with each signature that the tests called it with. Run it after the tests.
"""

import sys

from tokenway.core.jit import source_digest
from tokenway.core.kernel_cache import folders
from tokenway.jobs.compile.compile import SIGNATURES


def compiled() -> set[str]:
    """From the source as it is now."""
    titles = set()
    for path in (path for folder in folders() for path in folder.glob("[a-z]*")):
        name, digest = path.name.split("-")[:2]
        if int(digest, 16) == source_digest(name.partition(".")[0]):
            with path.open("rb") as file:
                titles.add(file.readline().decode().rstrip())
    return titles


if "--check" not in sys.argv:
    SIGNATURES.write_text("".join(f"{title}\n" for title in sorted(compiled())))
elif missing := compiled() - set(SIGNATURES.read_text().splitlines()):
    sys.exit("\n".join([*sorted(missing), "`tokenway compile` lacks these. Run: python -m scripts.kernel_signatures"]))
