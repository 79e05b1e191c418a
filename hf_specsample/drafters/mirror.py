"""The rows' texts as a drafter's own model reads them."""

import numpy as np

from ..runners.texts import Excerpt, Text, extended
from ..sampling.vocabulary import embeddable


class Mirror:
    """Each begins with what precedes the row's own text, and has a stand-in for any token that the model lacks."""

    def __init__(self, vocab: int, *, keeps_padding: bool = False) -> None:
        self.texts: dict[Text, Text] = {}
        self._shifts: dict[Text, int] = {}  # from a column of a row's text, past its prompt, to that of its mirror
        self._vocab, self._keeps_padding = vocab, keeps_padding

    def of(self, text: Text, end: int) -> Text:
        """Brought up to the column `end` of `text`."""
        if text not in self.texts:
            parts = [(part, part.prompt) for part in (text.earlier(), text) if part is not None]
            tokens = self._known(np.concatenate([np.array(part.tokens[:length]) for part, length in parts]))
            mask = np.concatenate([part.real(0, length) for part, length in parts])
            self._set(text, Text(tokens, mask) if self._keeps_padding else Text(tokens[mask]), text.prompt)
        own = self.texts[text]
        own.tokens.extend(self._known(np.array(text.tokens[len(own.tokens) - self._shifts[text] : end])))
        return own

    def column(self, text: Text, column: int) -> int:
        return column + self._shifts[text]

    def excerpt(self, draft: Excerpt, *, may_lack: bool = True) -> Excerpt:
        """`may_lack` says that a drafted token may be one that the model has no embedding for."""
        pairs = list(zip(draft.texts, draft.starts.tolist(), strict=True))
        texts = [self.of(*pair) for pair in pairs]
        tokens = embeddable(draft.tokens, self._vocab) if may_lack and draft.length else draft.tokens
        return Excerpt(texts, np.array([self.column(*pair) for pair in pairs]), tokens)

    def keep(self, text: Text, column: int) -> None:
        """It then ends at that column of `text`, as what lies past it may have been taken back."""
        del self.of(text, column).tokens[max(self.column(text, column), 0) :]

    def shorten(self, text: Text, end: int, length: int) -> None:
        """From now on it begins `length` columns before the column `end` of `text`."""
        own, last = self.texts[text], self.column(text, end)
        mask = extended(own.mask[None], last)[0]
        self._set(text, Text(own.tokens[last - length : last], mask[last - length :]), end)

    def drop(self, text: Text) -> Text:
        del self._shifts[text]
        return self.texts.pop(text)

    def _set(self, text: Text, own: Text, end: int) -> None:
        self.texts[text], self._shifts[text] = own, own.prompt - end

    def _known(self, tokens: np.ndarray) -> np.ndarray:
        return np.where((tokens >= 0) & (tokens < self._vocab), tokens, 0)
