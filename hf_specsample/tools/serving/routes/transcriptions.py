"""/v1/audio/transcriptions"""

import math
from collections.abc import Iterator
from typing import Any, Literal

import pydantic

from .. import fields, media
from ..answers import Answer, Json
from ..errors import ApiError
from ..served import Served
from ..speech import Transcript, Transcription


class TranscriptionRequest(fields.Fields):
    model_config = pydantic.ConfigDict(strict=False)  # a form holds only strings

    file: pydantic.StrictBytes
    model: str | None = None
    language: str = ""
    prompt: str = pydantic.Field("", max_length=1 << 16)
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: fields.Fraction = 0.0
    timestamp_granularities: list[Literal["segment"]] = []
    chunking_strategy: Literal["auto"] = "auto"
    stream: bool = False


class TranscriptionAnswer(Answer):
    def __init__(self, served: Served, form: dict[str, Any]) -> None:
        request = fields.validated(TranscriptionRequest, form)
        served.require(request.model, transcribes=True)
        self._format, self.is_streamed = request.response_format, request.stream
        is_timed = self._format not in ("json", "text")
        if request.stream and is_timed:
            raise ApiError("stream", "it needs the response_format json or text")
        if request.timestamp_granularities and self._format != "verbose_json":
            raise ApiError("timestamp_granularities", "it needs the response_format verbose_json")
        sound = media.sound_in(request.file, "file", served.processor.feature_extractor.sampling_rate)
        task = Transcription(served, sound, request.temperature)
        task.ask(request.language, request.prompt, is_timed=is_timed, is_scored=self._format == "verbose_json")
        self.tasks, self._seconds, self._transcript = [task], task.seconds, Transcript("")

    def add(self, index: int, result: Transcript | None) -> Iterator[Json]:
        if result is None:
            yield dict(type="transcript.text.done", text=self._transcript.text)
        else:
            self._transcript = result
            yield dict(type="transcript.text.delta", delta=result.text)

    def closing(self) -> list[str]:
        return ["[DONE]"]

    def whole(self) -> Json | str:
        text, language, segments = self._transcript
        usage = dict(type="duration", seconds=math.ceil(self._seconds))
        if self._format == "text":
            return f"{text}\n"
        if self._format == "json":
            return dict(text=text, usage=usage)
        if self._format == "verbose_json":
            verbose = dict(task="transcribe", language=language, duration=self._seconds, segments=segments)
            return dict(text=text, usage=usage) | verbose
        if self._format == "vtt":
            return "WEBVTT\n\n" + "".join(_cue(segment, ".") for segment in segments)
        return "".join(f"{segment['id'] + 1}\n{_cue(segment, ',')}" for segment in segments)


def _cue(segment: Json, point: str) -> str:
    times = []
    for name in ("start", "end"):
        seconds, thousandths = divmod(round(segment[name] * 1000), 1000)
        times.append(f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{point}{thousandths:03}")
    return f"{' --> '.join(times)}\n{segment['text'].strip()}\n\n"
