"""transformers' server, its chat templates and its loader's renaming."""

import dataclasses
from typing import Any

import transformers as tf
from packaging.version import Version

# Before this release, transformers' server had no model loader that could be replaced.
_SERVES_SINCE = "5.25"


def require_server() -> None:
    if Version(tf.__version__).release < Version(_SERVES_SINCE).release:
        raise ImportError(
            f"serve needs transformers {_SERVES_SINCE} or later, not {tf.__version__}; the `serve` extra installs it"
        )
    if not tf.utils.import_utils.is_serve_available():
        raise ImportError("serve needs the `serve` extra: pip install fastapi uvicorn openai python-multipart")


def run_server(source: Any, listener: Any, routes: tuple[str, ...], **settings: Any) -> None:
    """`transformers serve` with `settings`, on a listening socket. `source` is a `serving.source.Source`."""
    from transformers.cli.serve import Serve
    from transformers.cli.serving import server

    build_server = server.build_server

    def build_with_routes(*args: Any, **kwargs: Any) -> Any:
        app = build_server(*args, **kwargs)
        app.router.routes[:] = [route for route in app.router.routes if route.path in routes]
        return app

    class Server(Serve):
        def run(self) -> None:  # the constructor calls it
            self.loader = _ServerLoader(source)
            super().run(listener)

    server.build_server = build_with_routes  # `run` builds the app and serves it in one go
    try:
        Server(**settings)
    finally:
        server.build_server = build_server


def renamed_weights(model: tf.PreTrainedModel) -> dict[str, str] | None:
    """The patterns that turn the names in older checkpoints into the model's own."""
    return getattr(model, "_checkpoint_conversion_mapping", None)


def template_variables(processor: tf.ProcessorMixin) -> frozenset[str]:
    """Those that its chat template reads."""
    from transformers.utils.chat_template_utils import _get_template_variables

    template = processor.chat_template
    return _get_template_variables(template.get("default") if isinstance(template, dict) else template)


@dataclasses.dataclass
class _ServerLoader:
    """In place of the server's `ModelLoader`."""

    source: Any

    def load_config(self, model_id: str) -> Any:
        return self.source.configs()

    def load_processor(self, model_id: str) -> Any:
        return self.source.processor()

    def load_model_and_processor(self, model_id: str, on_progress: Any = None) -> Any:
        return self.source.model(), self.source.processor()
