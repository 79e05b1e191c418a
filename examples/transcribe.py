"""Transcribe speech with Whisper, a smaller Whisper drafting."""

import argparse
import wave

import numpy as np
from transformers import AutoProcessor, WhisperForConditionalGeneration

import hf_specsample

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("audio", help="a WAV file of up to 30 seconds: 16 kHz, mono, 16-bit")
parser.add_argument("--target", default="openai/whisper-small")
parser.add_argument("--draft", default="openai/whisper-tiny")
parser.add_argument("--max-new-tokens", type=int, default=256)
args = parser.parse_args()

with wave.open(args.audio) as file:
    if (file.getframerate(), file.getnchannels(), file.getsampwidth()) != (16000, 1, 2):
        parser.error("the audio must be 16 kHz, mono and 16-bit: ffmpeg -i INPUT -ar 16000 -ac 1 OUTPUT.wav")
    if file.getnframes() > 30 * 16000:
        parser.error("the audio must last at most 30 seconds")
    samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15

processor = AutoProcessor.from_pretrained(args.target)
model = hf_specsample.enable(WhisperForConditionalGeneration.from_pretrained(args.target))
draft = WhisperForConditionalGeneration.from_pretrained(args.draft)

inputs = processor(samples, sampling_rate=16000, return_attention_mask=True, return_tensors="pt")
ids = model.generate(**inputs, assistant_model=draft, max_new_tokens=args.max_new_tokens)

print(processor.decode(ids[0], skip_special_tokens=True))
print(hf_specsample.last_stats(model))
