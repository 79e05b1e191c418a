"""Texts on a runner: how far each has been read, and reading the start that several share only once."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from .base import NO_TAPS, Feed, Row, Runner, Scored, Taps
from .prefixes import PrefixCache
from .texts import Excerpt, Text, shared_length

# In tokens, on a CPU and elsewhere: about what a pass costs before it has read any.
_WORTH_A_PASS = {True: 16, False: 256}
_PADDING_PASSES = 4  # a wave's padding may cost as much as so many passes


class Reader:
    """It counts in a text's columns, where a runner counts in tokens."""

    def __init__(self, runner: Runner, prefixes: PrefixCache | None = None) -> None:
        """A text that joins begins with its longest start in `prefixes`, and one that leaves is put there."""
        self.runner = runner
        self.rows: dict[Text, Row] = {}
        self.read: dict[Text, int] = {}  # columns, drafted ones included
        self.reused = 0  # tokens that did not have to be read
        # Where a prompt parts from an earlier one, whose layers have let go of that column. A pass should end there.
        self.forks: dict[Text, int] = {}
        self._prefixes = prefixes
        # What each row holds beyond its text's tokens. An interrupt may come between a change of `read` and the row's.
        self._surplus: dict[Text, int] = {}

    @classmethod
    def holding(cls, runner: Runner, texts: Sequence[Text], columns: int) -> "Reader":
        """For a store whose rows are those of `texts`, in order, each with that many `columns` read."""
        reader = cls(runner)
        reader.rows, reader.read = dict(zip(texts, runner.store.rows, strict=True)), dict.fromkeys(texts, columns)
        return reader

    def twin(self, runner: Runner) -> "Reader":
        """The same texts for another `runner` over the same store. Use one of the two at a time."""
        twin = copy.copy(self)
        twin.runner, twin.read = runner, dict(self.read)
        if runner.store is not self.runner.store:  # it is another view of transformers' cache
            twin._surplus = {}
            twin.rows = dict(zip(self.rows, runner.store.rows, strict=True))
        return twin

    def join(self, text: Text, like: Row | None = None, length: int = 0, *, column: int | None = None) -> None:
        """It begins with up to `length` tokens of `like`. With a `column`, it goes on from there, whatever it holds."""
        row = self.rows[text] = self.runner.store.add(like, length)
        self.read[text] = (text.column_after(row.length) if row.length else 0) if column is None else column
        self._surplus.pop(text, None)
        self.reused += row.length

    def leave(self, text: Text) -> None:
        self.save(text)
        del self.read[text]
        self._surplus.pop(text, None)
        self.forks.pop(text, None)
        self.runner.store.drop(self.rows.pop(text))

    def save(self, text: Text) -> None:
        if self._prefixes is not None:
            saved = self.runner.store.copy_of(self.rows[text])
            self._prefixes.put(text.unpadded(self.read[text]), saved, saved.store.size, saved.store.shortest(saved))

    def wave(
        self, texts: Sequence[Text], device: torch.device, *, waits: bool = True, budget: int | None = None
    ) -> list[Text]:
        """Those of `texts` whose prompts are to be read next. They have then joined.

        With `waits`, a text is left for later if it could copy much from one of those, or would need much padding.
        None joins once the others have a `budget` of tokens to read.
        """
        worth = _WORTH_A_PASS[device.type == "cpu"]
        wave = [text for text in texts if text in self.rows]
        # Only texts that begin with the same `worth` tokens are compared.
        held: dict[bytes, list[tuple[Row, np.ndarray]]] = defaultdict(list)
        coming: dict[bytes, list[np.ndarray]] = defaultdict(list)
        for text, read in self.read.items():
            held[(tokens := text.unpadded(read))[:worth].tobytes()].append((self.rows[text], tokens))
        for text in wave:
            coming[(tokens := text.unpadded(text.prompt))[:worth].tobytes()].append(tokens)
        unread = [text.count(text.prompt) - self.rows[text].length for text in wave]
        total, longest = sum(unread), max(unread, default=0)
        for text in [text for text in texts if text not in self.rows]:
            if budget is not None and total >= budget:
                break
            tokens = text.unpadded(text.prompt)
            wanted, start = tokens[:-1], tokens[:worth].tobytes()  # the last is read in any case, for its logits
            sources = [(row, shared_length(wanted, other)) for row, other in held[start] if len(wanted) >= worth]
            sources = [(row, length) for row, length in sources if length >= self.runner.store.shortest(row)]
            sources += [] if self._prefixes is None else [self._prefixes.longest(wanted)]
            like, length = max(sources, key=lambda source: source[1], default=(None, 0))
            own = len(tokens) - length
            if waits and wave:
                could_copy = own > worth and any(shared_length(wanted, one) >= length + worth for one in coming[start])
                padding = 0 if self.runner.skips_padding else max(longest, own) * (len(wave) + 1) - total - own
                if could_copy or padding > _PADDING_PASSES * worth:
                    continue
            self.join(text, like, length)
            shared = 0 if self._prefixes is None else self._prefixes.shared(wanted)
            if shared >= length + worth and (waits or len(texts) == 1):
                self.forks[text] = text.column_after(shared)
            wave.append(text)
            coming[start].append(tokens)
            total, longest = total + own, max(longest, own)
        return wave

    def run(self, excerpt: Excerpt, logits: int = 1, taps: Taps = NO_TAPS, states: Tensor | None = None) -> Scored:
        """A pass over what is unread of `excerpt`. The rest is as in a `Feed`, whose rows end together."""
        texts, read = excerpt.texts, np.array([self.read[text] for text in excerpt.texts])
        widths, ends = excerpt.starts + excerpt.length - read, excerpt.starts + excerpt.lengths
        width = int(widths.max())
        columns = (read + widths)[:, None] + np.arange(-width, 0)
        real = (columns >= read[:, None]) & (columns < ends[:, None])
        for row, text in enumerate(texts):
            if read[row] < len(text.mask) and not self.runner.is_lock_step:
                real[row, width - widths[row] :] &= text.real(read[row], read[row] + widths[row])
        self._note_surplus(texts)
        ids = excerpt.ids(None if self.runner.is_lock_step else width)
        scored = self.runner.run(Feed([self.rows[text] for text in texts], ids, real, logits, taps, states))
        self.read.update(zip(texts, ends.tolist(), strict=True))
        for text in texts if self._prefixes is not None else ():
            # A state cannot go back over a reply, and the next prompt may not repeat that, or not its reasoning.
            is_last_chance = self.read[text] == text.prompt and bool(self.runner.store.recurrences)
            if is_last_chance or self.read[text] == self.forks.get(text):
                self.forks.pop(text, None)
                self.save(text)
        return scored

    def keep(self, columns: Mapping[Text, int]) -> None:
        """Forget what lies past those `columns`, once a round. It may forget more, so look at `read` afterwards."""
        self._note_surplus(columns)
        lengths = {}
        for text, column in columns.items():
            self.read[text] = column = min(max(column, 0), self.read[text])
            lengths[self.rows[text]] = self._tokens_before(text, column) + self._surplus[text]
        self.runner.keep(lengths)
        for text in columns:
            if lost := lengths[self.rows[text]] - self.rows[text].length:
                self.read[text] = self.read[text] - lost if self.rows[text].length else 0
                del self._surplus[text]

    def _note_surplus(self, texts: Iterable[Text]) -> None:
        for text in texts:
            if text not in self._surplus:
                self._surplus[text] = self.rows[text].length - self._tokens_before(text, self.read[text])

    def _tokens_before(self, text: Text, column: int) -> int:
        return column if self.runner.is_lock_step else text.count(column)
