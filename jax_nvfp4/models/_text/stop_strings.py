"""`StopStrings`: cuts a stream of text short at the first of some strings."""

from collections.abc import Sequence


class StopStrings:
    """A string may span several pieces of text, so an end that could become one is held back."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings, self._held = strings, ""
        self.found = False

    def add(self, piece: str) -> str:
        """The text that is now known to come before any of the strings."""
        if self.found:
            return ""
        text = self._held + piece
        if starts := [start for string in self._strings if (start := text.find(string)) >= 0]:
            self.found, self._held = True, ""
            return text[: min(starts)]
        could_begin = (i for i in range(len(text)) if any(string.startswith(text[i:]) for string in self._strings))
        settled = next(could_begin, len(text))
        self._held = text[settled:]
        return text[:settled]

    def flush(self) -> str:
        """What was held back, at the end of the stream."""
        held, self._held = self._held, ""
        return held
