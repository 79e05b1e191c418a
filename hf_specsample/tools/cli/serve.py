"""`hf-specsample serve`: transformers' OpenAI-compatible server, with a draft."""

import argparse
import functools
import ipaddress
import json
import logging
import os
import socket

from ... import notices
from ...runners import compat
from ..serving.guards import ROUTES
from ..serving.model import ServedModel, log
from ..serving.source import Source
from ..text.escaping import one_line
from . import loading, options, terminal, values

_port = values.checked(int, lambda value: 0 <= value < 2**16, "a port from 0 to 65535")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_model_arguments(parser)
    options.add_speculative_arguments(parser)

    group = parser.add_argument_group("server")
    group.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: this machine only)")
    group.add_argument("--port", type=_port, default=8000, help="0 takes a free one (default: %(default)s)")
    group.add_argument("--seed", type=values.seed, metavar="N", help="set once, as the server starts")
    group.add_argument(
        "--max-model-len", type=values.positive_int, metavar="N", help="refuse prompts of N tokens or more"
    )
    group.add_argument("--enable-cors", action="store_true", help="let any web page call the server")
    options.add_template_argument(group)


def run(args: argparse.Namespace) -> None:
    compat.require_server()
    options.speculative_config(args)  # a bad option should not wait for the weights
    terminal.set_verbosity(args.verbose)
    template_values = args.chat_template_kwargs or {}
    source = Source(args.target, args.trust_remote_code, template_values, functools.partial(_load, args))
    source.configs()
    with _listen(args.host, args.port) as listener:
        host, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(host).is_loopback:
            notices.warn(f"the server has no authentication: anyone who can reach port {port} can use it")
        address = f"[{host}]" if ":" in host else host
        print(f"Loading {one_line(args.target)}, to serve it at http://{address}:{port}/v1", flush=True)
        settings = dict(
            force_model=args.target,
            default_seed=args.seed,
            max_model_len=args.max_model_len,
            enable_cors=args.enable_cors,
            chat_template_kwargs=json.dumps(template_values),
        )
        try:
            compat.run_server(source, listener, routes=ROUTES, **settings)
        except RuntimeError as error:  # it holds the worker's own error, as text
            raise ChildProcessError(str(error)) from error


def _listen(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use costs no wait. Early clients are held until it has."""
    if not host:  # as from an unset shell variable; to a socket it means every address
        raise ValueError("--host is empty; for every address of this machine, give 0.0.0.0")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}; see --host and --port") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # a token is a small packet
    return listener


def _load(args: argparse.Namespace) -> ServedModel:
    """Runs in the worker process."""
    terminal.shorten_warnings()
    terminal.show(log)
    try:
        target, drafts, tokenizer = loading.load(args)
        draft = next(iter(drafts), None)
        drafting = options.drafting_kwargs(options.speculative_config(args), tokenizer, draft, args.early_exit)
        return ServedModel(target, drafting)
    except Exception:
        if not os.environ.get(terminal.TRACEBACK):
            logging.disable()  # the server would log a traceback before our one line
        raise
