"""A traceback's frames, as Python, IPython and rich print them, and whose code each is."""

import re
from dataclasses import dataclass

_FRAME = re.compile(
    r'File "([^"\n]+)", line (\d+)(?:, in (\S+))?'
    r"|File (\S+\.py):(\d+), in ([\w.]+)"  # IPython
    r"|│ (\S+\.py):(\d+) in ([\w<>]*)"  # rich
)
_MARKED_CODE = re.compile(r"(?:-+>|❱) *\d+ [│ ]*(.*)")  # the line that ran, among those that IPython and rich show
_RANK_LABEL = r"^(?:\S*\[rank ?\d+\]:|\s*\d+:|[\w.-]+: (?=\s)|>)?\s*"
_CODE = re.compile(
    _RANK_LABEL + r"(?:from [\w.]+ import |import [\w.]+(?:$|,| as )|except\b.*:$|raise |assert )"
    r"|(?:^>?|[;&|{] )\s*(?:echo|printf) |^\s*(?:print|logger\.\w+|logging\.\w+|warnings\.warn)\(|^\s*grep .*[\"']"
    r"|^\s*if .*[\"'].*(?::|; *then\b.*|\]\]?)\s*$"
    r"|^\s*(?:│ +(?:❱ *)?\d+ │|-+> *\d+ |\d+ {2,}\S.*[(),:]$)"  # the source that rich and IPython show
)
_INSTALLED = re.compile(r"-packages/(\w+)|/(transformers_modules)/")
_PYTHON = re.compile(r"^<(?:frozen|string|template)|/lib(?:64)?/python[\d.]*/|/bin/[\w-]+$|\.p[xy][ix]$")


@dataclass(frozen=True)
class Frame:
    """One call in a traceback."""

    file: str
    line: str
    function: str
    code: str
    """The line of source, where the traceback shows it."""

    @property
    def package(self) -> str | None:
        """`python` for the standard library, and None for the user's own code."""
        path = self.file.replace("\\", "/")
        if found := _INSTALLED.search(path):
            return found[1] or found[2]
        return "python" if _PYTHON.search(path) else None

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}"


def frames(traceback: str) -> list[Frame]:
    """The outermost first."""
    headings, result = list(_FRAME.finditer(traceback)), []
    for heading, following in zip(headings, [*headings[1:], None], strict=False):
        file, line, *function = (group for group in heading.groups() if group is not None)
        body = traceback[heading.end() : following.start() if following else None].partition("\n")[2]
        marked = _MARKED_CODE.search(body)
        code = marked[1] if marked else re.sub(_RANK_LABEL, "", body.partition("\n")[0])
        result.append(Frame(file, line, "".join(function), code.strip()))
    return result


def is_code(line: str) -> bool:
    """Source that only mentions an error, such as an import of its class or the `raise` in its traceback."""
    return bool(_CODE.search(line))
