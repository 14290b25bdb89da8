r"""The result that a worked answer marks as its own: <answer>, \boxed{} or ####."""

import re

_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL | re.IGNORECASE)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_AFTER_HASHES = re.compile(r"(?<!#)####(?!#)(.+)(\Z|\n)")
# Boxes with no more than this between them are one answer, such as an equation's two roots.
_BETWEEN_BOXES = re.compile(
    r"(?:[\s$,;，、*{}]|\\[()\[\], ]|\\q?quad|\\text\b|and|or|和|或|\w(_\w)? ?=){0,40}"
)


def marked_results(text: str) -> list[str]:
    """In order, so the last is the final one."""
    if tagged := _TAGGED.findall(text):
        return [result for inner in tagged for result in marked_results(inner) or [inner.strip()]]
    groups, end = list[list[str]](), 0
    while (box := _BOX.search(text, end)) and (close := _closing_brace(text, box.end())):
        if not groups or not _BETWEEN_BOXES.fullmatch(text, end, box.start()):
            groups.append([])
        groups[-1].append(text[box.end() : close].strip())
        end = close + 1
    # Markdown's headings start with #### too, but more text follows them.
    hashes = [
        match[1].strip()
        for match in _AFTER_HASHES.finditer(text, end)
        if match.end() >= len(text.rstrip()) or re.fullmatch(r"[\s$]*-?[\d,./]+\s*", match[1])
    ]
    results = [*(", ".join(dict.fromkeys(group)) for group in groups), *hashes]
    return [*filter(None, results)] or results  # an empty box is a mention of one, unless it is all there is


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return brace.start()
    return None
