"""From a request's fields to the settings of `generate`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import transformers as tf

from ..lists import as_list
from .errors import ApiError
from .fields import TextRequest
from .served import Served

COLDEST = 1e-5  # a lower temperature is greedy, as it could overflow the scores
_SHAPING = ("temperature", "top_p", "top_k", "min_p")
_FOR_SAMPLING = (*_SHAPING, "typical_p", "epsilon_cutoff", "eta_cutoff")
# Whatever the model's own config says. The repetition penalty and the stop strings are applied here.
PLAIN = dict(
    num_beams=1, num_return_sequences=1, return_dict_in_generate=False, repetition_penalty=1.0, stop_strings=None
)


@dataclass
class Plan:
    """What the choices of a request share."""

    served: Served
    request: TextRequest
    max_tokens: int | None
    choices: int = 1
    alternatives: int | None = None  # beside each token's log probability; None for none of those
    predicted: Sequence[int] = ()  # what a reply will probably repeat
    settings: dict[str, Any] = field(init=False)  # of `generate`

    def __post_init__(self) -> None:
        served, request = self.served, self.request
        saved, given = served.model.generation_config, request.generation_config.model_dump(exclude_none=True)
        self.options = given.pop("speculative_config")
        seed = self.options.pop("seed", None)
        seed = seed if request.seed is None else request.seed
        self.seed = served.seeds.getrandbits(63) if seed is None else seed % 2**64
        self.max_tokens = self.max_tokens or given.get("max_new_tokens")
        self.stops = request.stop + as_list(given.get("stop_strings", saved.stop_strings))
        penalties = request.repetition_penalty, request.repeat_penalty, given.get("repetition_penalty")
        self.penalty = float(next(filter(None, (*penalties, saved.repetition_penalty)), 1.0))
        self.bias = {int(token): bias for token, bias in request.logit_bias.items()}
        self.ends = as_list(given.get("eos_token_id", saved.eos_token_id))
        served.require_known(list(self.bias), "logit_bias")
        suppressed, bad_words = given.get("suppress_tokens", ()), given.get("bad_words_ids", ())
        for ids in (given.get("eos_token_id", ()), suppressed, *bad_words):
            served.require_known(ids, "generation_config")
        if len({*suppressed, *(ids[0] for ids in bad_words if len(ids) == 1)}) == served.vocab:
            raise ApiError("generation_config", "it bans every token")
        self.settings = self._sampling(given, saved) | PLAIN

    def seeds(self) -> list[int]:
        """One for each choice. The first has the text that plain `generate` has for the request's seed."""
        return [self.seed, *np.random.SeedSequence(self.seed).generate_state(self.choices - 1, np.uint64).tolist()]

    def _sampling(self, given: dict[str, Any], saved: tf.GenerationConfig) -> dict[str, Any]:
        """A request that shapes sampling, or wants several choices, asks for it. Otherwise the model's config says."""
        shaping = {name: value for name in _SHAPING if (value := getattr(self.request, name)) is not None}
        settings = dict(do_sample=bool(shaping or self.choices > 1 or saved.do_sample)) | given | shaping
        if not settings["do_sample"] or settings.get("temperature", 1.0) < COLDEST:
            return {name: value for name, value in settings.items() if name not in _FOR_SAMPLING} | {"do_sample": False}
        if (shaping or self.choices > 1) and not given and saved.top_k is None:
            settings.setdefault("top_k", 0)  # transformers' default of 50 is no part of OpenAI's API
        return settings | ({"top_k": 0} if settings.get("top_k") == -1 else {})
