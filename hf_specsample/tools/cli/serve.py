"""`hf-specsample serve`: an OpenAI-compatible server, with a draft."""

import argparse
import dataclasses
import ipaddress
import os
import random
import socket
from pathlib import Path
from typing import Any

from accelerate.utils import convert_file_size_to_int

from ... import notices
from ...plugin.checkpoints.checkpoint import Checkpoint
from ...runners import compat
from ..text.escaping import one_line
from . import loading, options, terminal, values

API_KEY = "HF_SPECSAMPLE_API_KEY"  # an environment variable
_TEXT_BODY, _MEDIA_BODY = 8_000_000, 32_000_000  # bytes

_port = values.checked(int, lambda value: 0 <= value < 2**16, "a port from 0 to 65535")
_size = values.checked(
    lambda text: convert_file_size_to_int(int(text) if text.isdigit() else text), bool, "a size such as 8MB"
)
_origin = values.checked(
    lambda text: text.removesuffix("/"), lambda text: "://" in text or text == "*", "an origin such as https://host"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_model_arguments(parser)
    options.add_speculative_arguments(parser)

    group = parser.add_argument_group("replies")
    group.add_argument("--served-model-name", nargs="+", metavar="NAME", help="in place of the target's own name")
    group.add_argument("--chat-template", metavar="TEMPLATE", help="a Jinja file or text, in place of the model's")
    options.add_template_argument(group)
    group.add_argument("--seed", type=values.seed, metavar="N", help="seeds the requests that have no seed")
    group.add_argument(
        "--max-model-len", type=values.positive_int, metavar="N", help="the most tokens in a prompt and its reply"
    )
    group.add_argument(
        "--max-batch-size", type=values.positive_int, metavar="N", help="replies at a time (default: as fit and pay)"
    )
    group.add_argument("--no-prefix-cache", action="store_true", help="keep nothing of a request for later ones")

    group = parser.add_argument_group("access")
    group.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: this machine only)")
    group.add_argument("--port", type=_port, default=8000, help="0 takes a free one (default: %(default)s)")
    keys = group.add_mutually_exclusive_group()
    keys.add_argument("--api-key", metavar="KEY", help=f"what clients must send (default: ${API_KEY})")
    keys.add_argument("--no-api-key", action="store_true", help="listen beyond this machine without one")
    group.add_argument(
        "--enable-cors", nargs="*", type=_origin, metavar="ORIGIN", help="let those web pages call it, or any"
    )
    group.add_argument("--allow-urls", action="store_true", help="fetch the http(s) URLs of images, sounds and videos")
    group.add_argument(
        "--max-body-size",
        type=_size,
        metavar="SIZE",
        help="default: 8MB, or 32MB for a model that reads more than text",
    )
    group.add_argument(
        "--max-requests",
        type=values.positive_int,
        default=256,
        metavar="N",
        help="that may run or wait at a time (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> None:
    """All that can be wrong with the flags is found before the weights are read."""
    compat.require_server()
    try:
        from ..serving import app, gate, served, server, worker
    except ImportError as error:
        raise ImportError(f'serve needs the `serve` extra ({error}): pip install "hf_specsample[serve]"') from error
    config = options.speculative_config(args)
    config = dataclasses.replace(config, prefix_cache=not args.no_prefix_cache)
    terminal.set_verbosity(args.verbose)
    processor, api_key = _processor(args), _api_key(args)
    with _listen(args.host, args.port, is_guarded=api_key is not None or args.no_api_key) as listener:
        host, port = listener.getsockname()[:2]
        is_local = ipaddress.ip_address(host).is_loopback
        if not is_local and api_key is None:
            notices.warn(f"the server has no API key: anyone who can reach port {port} can use it")
        address = f"[{host}]" if ":" in host else host
        print(f"Loading {one_line(args.target)}, to serve it at http://{address}:{port}/v1", flush=True)

        target, drafts, tokenizer = loading.load(args)
        drafting = options.drafting_kwargs(config, tokenizer, next(iter(drafts), None), args.early_exit)
        model = served.Served(
            compat.base_model(target),
            processor,
            args.served_model_name or [args.target],
            args.max_model_len,
            args.chat_template_kwargs or {},
            args.allow_urls,
            random.Random(args.seed),
        )
        most_bytes = args.max_body_size or (_MEDIA_BODY if model.has_processor else _TEXT_BODY)
        origins = () if args.enable_cors is None else args.enable_cors or [gate.ANY]
        access = gate.Access(most_bytes, args.max_requests, args.host, is_local, api_key, origins)
        terminal.show(worker.log)
        engine = worker.Worker(target, drafting, args.max_batch_size)
        engine.warm_up()
        server.Server(app.make_app(model, engine, access), engine, listener).run()


def _processor(args: argparse.Namespace) -> Any:
    checkpoint = Checkpoint.find(args.target, args.trust_remote_code)
    if checkpoint.config.is_encoder_decoder and not checkpoint.reads_audio():
        raise ValueError(f"{args.target!r} is an encoder-decoder model for text, and those are not served")
    processor = checkpoint.processor()
    if (template := args.chat_template) is not None:
        if os.path.isfile(template):
            template = Path(template).read_text(encoding="utf-8")
        elif "{" not in template:
            raise ValueError(f"--chat-template {template!r} is neither a file nor a template")
        compat.require_template(template)
        processor.chat_template = template
    return processor


def _api_key(args: argparse.Namespace) -> str | None:
    key = None if args.no_api_key else os.environ.get(API_KEY) if args.api_key is None else args.api_key
    if key is not None and not key.strip():  # as from an unset shell variable
        raise ValueError(f"the API key is empty; see --api-key and {API_KEY}")
    return key and key.strip()


def _listen(host: str, port: int, *, is_guarded: bool) -> socket.socket:
    """Before the model loads, so that a port in use costs no wait. Early clients are held until it has."""
    if not host:  # as from an unset shell variable; to a socket it means every address
        raise ValueError("--host is empty; for every address of this machine, give 0.0.0.0")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host, port, family)[0][4]
        if not is_guarded and not ipaddress.ip_address(address[0]).is_loopback:
            raise ValueError(f"other machines can reach {host}, so give --api-key or {API_KEY}, or else --no-api-key")
        listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}; see --host and --port") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # a token is a small packet
    return listener
