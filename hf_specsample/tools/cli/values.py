"""Types for argparse: each turns a flag's text into a value, or says what it expected."""

import argparse
import json
import math
from collections.abc import Callable
from typing import TypeVar

import torch
from accelerate.utils import convert_file_size_to_int

Value = TypeVar("Value")


def checked(convert: Callable[[str], Value], valid: Callable[[Value], bool], expected: str) -> Callable[[str], Value]:
    def parse(text: str) -> Value:
        try:
            if valid(value := convert(text)):
                return value
        except (ValueError, RuntimeError):
            pass
        raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")

    return parse


def _memory(text: str) -> dict[int | str, int]:
    limits: dict[int | str, int] = {}
    for part in text.split(","):
        name, _, size = (word.strip() for word in part.rpartition("="))
        key = int(name) if name.isdigit() else name or "cpu"
        limits[key] = convert_file_size_to_int(int(size) if size.isdigit() else size)
    return limits


def _device(text: str) -> torch.device:
    return torch.device(int(text) if text.isdigit() else text)


def _is_present(device: torch.device) -> bool:
    return device.type == "cpu" or (device.index or 0) < torch.get_device_module(device).device_count()


count = checked(int, lambda value: value >= 0, "an integer >= 0")
positive_int = checked(int, lambda value: value > 0, "an integer > 0")
positive_float = checked(float, lambda value: 0 < value < math.inf, "a number > 0")
non_negative_float = checked(float, lambda value: 0 <= value < math.inf, "a number >= 0")
fraction = checked(float, lambda value: 0 <= value <= 1, "a number from 0 to 1")
seed = checked(int, lambda value: 0 <= value < 2**64, "an integer from 0 to 2**64 - 1")
json_object = checked(json.loads, lambda value: isinstance(value, dict), 'a JSON object such as {"name": false}')
device = checked(_device, _is_present, "a device of this machine, such as cpu or cuda:0")
memory = checked(
    _memory,
    lambda limits: all(isinstance(key, int) or key in ("cpu", "mps") for key in limits),
    "sizes such as 8GB or 0=20GB,cpu=60GB",
)


def draft_length(text: str) -> int | str:
    return text if text == "auto" else checked(int, lambda value: value >= 0, "auto or an integer >= 0")(text)
