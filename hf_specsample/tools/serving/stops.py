"""Stop strings in a text that comes in pieces."""

from collections.abc import Iterable


class Stops:
    def __init__(self, strings: Iterable[str]) -> None:
        self._strings = [string for string in strings if string]
        self._beginnings = {string[:end] for string in self._strings for end in range(1, len(string))}
        self.held = ""  # it may be the beginning of one
        self.is_met = False

    def mentions(self, text: str) -> bool:
        return any(text in string for string in self._strings)

    def feed(self, piece: str) -> str:
        """What is now sure to come before any of them."""
        text, self.held = self.held + piece, ""
        if starts := [start for string in self._strings if (start := text.find(string)) >= 0]:
            self.is_met = True
            return text[: min(starts)]
        end = next((start for start in range(len(text)) if text[start:] in self._beginnings), len(text))
        self.held = text[end:]
        return text[:end]
