"""Transcribing a sound of any length. Only Whisper takes a language and a prompt, and gives times."""

import itertools
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers as tf
from torch import Tensor

from ...runners import compat
from .errors import ApiError
from .plans import COLDEST
from .served import Served
from .tasks import Generate, Task

_FRAMES_A_SECOND = 100
_FRAMES_A_STAMP = 2


class Transcript(NamedTuple):
    text: str
    language: str = ""
    segments: Sequence[dict[str, Any]] = ()


class Transcription(Task):
    def __init__(self, served: Served, sound: np.ndarray, temperature: float) -> None:
        super().__init__()
        self._model, self._processor, self._sound = served.model, served.processor, sound
        self._temperature = temperature if temperature >= COLDEST else 0.0
        self._tokenizer, self._extractor = served.tokenizer, served.processor.feature_extractor
        self.seconds = len(sound) / self._extractor.sampling_rate
        self._is_whisper = isinstance(served.processor, tf.WhisperProcessor)
        self._seed, self._context = served.seeds.getrandbits(63), served.context
        self._settings: dict[str, Any] = dict(temperature=temperature) if self._temperature else {}
        self._language = ""  # as its token spells it
        self._is_timed = self._is_scored = False

    def ask(self, language: str, prompt: str, *, is_timed: bool, is_scored: bool) -> None:
        for param, is_asked in dict(language=language, prompt=prompt, response_format=is_timed).items():
            if is_asked and not self._is_whisper:
                raise ApiError(param, "only Whisper takes that")
        self._is_timed, self._is_scored = is_timed, is_scored
        if language:
            codes = {name: code for code, name in compat.whisper_languages().items()}
            self._language = f"<|{codes.get(language.lower(), language.lower())}|>"
            if self._language not in (self._languages or ["<|en|>"]):
                raise ApiError("language", f"this model does not know {language!r}; give an ISO 639-1 code")
        if prompt:
            try:
                ids = self._processor.get_prompt_ids(prompt, return_tensors="pt")
            except ValueError as error:
                raise ApiError("prompt", str(error)) from None
            ids = torch.cat([ids[:1], ids[1:][1 - self._context // 2 :]])  # Whisper keeps half its context for the text
            self._settings["prompt_ids"] = ids.to(compat.input_device(self._model))

    def run_alone(self, generate: Generate) -> None:
        def stop_if_cancelled(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            if self.is_cancelled:  # to say True would end only one window
                raise ApiError(None, "the client hung up")
            return torch.zeros(len(ids), dtype=torch.bool, device=ids.device)

        settings = self._settings | dict(stopping_criteria=tf.StoppingCriteriaList([stop_if_cancelled]))
        options: dict[str, Any] = dict(sampling_rate=self._extractor.sampling_rate, return_tensors="pt")
        if not self._is_whisper:
            settings |= dict(do_sample=bool(self._temperature), max_length=self._context)
            ids = generate(dict(self._processor(self._sound, **options)), dict(seed=self._seed), **settings)
            return self.send(Transcript(self._text(ids[0])))
        is_long = len(self._sound) > self._extractor.n_samples
        options |= dict(truncation=False, padding="longest") if is_long else {}
        inputs = dict(self._extractor(self._sound, return_attention_mask=True, **options))
        features = inputs["input_features"]
        if self._languages:
            self._language = self._language or self._detected_language(features)
            settings |= dict(language=self._language, task="transcribe")
        settings |= dict(return_timestamps=is_long or self._is_timed, return_segments=True, top_k=0)
        (segments,) = generate(inputs, dict(seed=self._seed), **settings)["segments"]
        text = self._text([token for segment in segments for token in segment["tokens"].tolist()]).strip()
        language = compat.whisper_languages().get(self._language.strip("<|>"), "english")
        self.send(Transcript(text, language, self._described(segments, features) if self._is_timed else ()))

    def __str__(self) -> str:
        return f"{self.seconds:.1f} seconds of sound"

    @property
    def _languages(self) -> dict[str, int]:
        """Empty for a model that knows only English."""
        config = self._model.generation_config
        return getattr(config, "lang_to_id", {}) if getattr(config, "is_multilingual", False) else {}

    def _text(self, ids: Any) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True)

    def _window(self, features: Tensor, seek: int) -> Tensor:
        window = features[..., seek : seek + (width := self._extractor.nb_max_frames)]
        window = torch.nn.functional.pad(window, (0, width - window.shape[-1]))
        return window.to(compat.input_device(self._model), self._model.dtype)

    def _detected_language(self, features: Tensor) -> str:
        return self._tokenizer.convert_ids_to_tokens(int(self._model.detect_language(self._window(features, 0))[0]))

    def _described(self, segments: list[dict[str, Any]], features: Tensor) -> list[dict[str, Any]]:
        first_stamp = self._model.generation_config.no_timestamps_token_id + 1

        def seek_of(segment: dict[str, Any]) -> int:
            """The frame at which its window begins."""
            stamps = max(int(segment["tokens"][0]) - first_stamp, 0)
            return max(round(float(segment["start"]) * _FRAMES_A_SECOND) - stamps * _FRAMES_A_STAMP, 0)

        described: list[dict[str, Any]] = []
        for seek, group in itertools.groupby((one for one in segments if len(one["tokens"])), seek_of):
            window = list(group)
            ids = [token for segment in window for token in segment["tokens"].tolist()]
            scores = self._scores(ids, self._window(features, seek)) if self._is_scored else {}
            for segment in window:
                times = {name: round(min(float(segment[name]), self.seconds), 3) for name in ("start", "end")}
                words = dict(tokens=segment["tokens"].tolist(), text=self._text(segment["tokens"]))
                described.append(dict(id=len(described), seek=seek) | times | words | scores)
        return described

    @torch.no_grad()
    def _scores(self, ids: list[int], window: Tensor) -> dict[str, float]:
        """Whisper's measures of a window's text, from one more pass over it."""
        config = self._model.generation_config
        lead = [config.decoder_start_token_id]
        lead += [self._languages[self._language], config.task_to_id["transcribe"]] if self._languages else []
        whole = torch.tensor([(lead + ids)[: self._context]], device=window.device)
        logprobs = self._model(window, decoder_input_ids=whole).logits[0].float().log_softmax(-1)  # [columns, vocab]
        text = self._text(ids).encode()
        return dict(
            temperature=self._temperature,
            avg_logprob=float(logprobs[len(lead) - 1 : -1].gather(1, whole[0, len(lead) :, None]).mean()),
            compression_ratio=len(text) / len(zlib.compress(text)),
            no_speech_prob=float(logprobs[0, config.no_timestamps_token_id - 1].exp()),
        )
