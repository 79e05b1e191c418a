"""The controls of the demo, and serving it."""

import argparse
import html
import os
from collections.abc import Iterator
from typing import Any

from ..config import OWN_DRAFTS
from ..plugin.loading.pair import load_pair
from ..prompts import Example
from ..tools.bench.comparison import WAYS
from ..tools.bench.workload import padded
from ..tools.text.escaping import code_span
from . import page
from .runs import Run, compare

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT = "Write a Python function that checks whether a number is prime."
_MAX_PROMPT_TOKENS = 512
_MAX_NEW_TOKENS = 256
_WARM_UP_TOKENS = 8


def main(target: str = TARGET, draft: str = DRAFT) -> None:
    """Serve the demo. The command line can name other models."""
    parser = argparse.ArgumentParser(description="Compare plain and speculative generation in a browser.")
    parser.add_argument("--target", default=target)
    parser.add_argument("--draft", default=draft, help="a smaller model with the same tokenizer")
    parser.add_argument("--port", type=int)
    args = parser.parse_args()
    if args.draft in OWN_DRAFTS:
        parser.error(f"--draft must be a separate model, not {args.draft}")
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    gr = _gradio()
    app = build(*load_pair(args.target, args.draft))
    theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"])
    # Gradio binds to loopback unless GRADIO_SERVER_NAME says otherwise, as it does in a Space.
    app.launch(server_port=args.port, share=False, theme=theme, css=page.CSS)


def build(target: Any, draft: Any, tokenizer: Any) -> Any:
    """The app, not yet launched."""
    gr = _gradio()
    # One-off costs, such as compiling the kernels, belong to none of the timings.
    list(compare(target, draft, tokenizer, 0, **_inputs(_PROMPT, target, tokenizer), max_new_tokens=_WARM_UP_TOKENS))

    def respond(prompt: str, max_new_tokens: int, temperature: float, seed: int | None) -> Iterator[str]:
        if not prompt.strip() or seed is None:
            raise gr.Error("Give a prompt and a seed.", print_exception=False)
        try:
            inputs = _inputs(prompt, target, tokenizer)
        except ValueError as error:
            raise gr.Error(html.escape(str(error)), print_exception=False) from None
        if (length := inputs["input_ids"].shape[1]) > _MAX_PROMPT_TOKENS:
            raise gr.Error(f"The prompt has {length} tokens; the limit is {_MAX_PROMPT_TOKENS}.", print_exception=False)
        settings = dict(do_sample=True, temperature=float(temperature)) if temperature else dict(do_sample=False)
        for runs in compare(target, draft, tokenizer, seed, **inputs, max_new_tokens=int(max_new_tokens), **settings):
            yield page.render(runs)

    with gr.Blocks(title="Exact speculative sampling", analytics_enabled=False) as app:
        gr.Markdown(
            f"# Exact speculative sampling\n{code_span(draft.name_or_path)} drafts for "
            f"{code_span(target.name_or_path)}. The three runs share a seed and are timed one after the other, "
            "reading the prompt included. Temperature 0 is greedy."
        )
        prompt = gr.Textbox(_PROMPT, label="Prompt")
        with gr.Row(equal_height=True):
            length = gr.Slider(8, _MAX_NEW_TOKENS, 96, step=8, label="New tokens")
            temperature = gr.Slider(0, 1.5, 0.7, step=0.1, label="Temperature")
            seed = gr.Number(0, label="Seed", precision=0, minimum=0, maximum=2**32 - 1)
            button = gr.Button("Generate", variant="primary")
        results = gr.HTML(page.render({way: Run() for way in WAYS}), padding=False)
        # One visitor at a time: the runs share the global seed, and would slow each other down.
        controls = [prompt, length, temperature, seed]
        gr.on([button.click, prompt.submit], respond, controls, results, concurrency_limit=1, show_progress="minimal")
    return app


def _inputs(prompt: str, target: Any, tokenizer: Any) -> dict[str, Any]:
    return padded([Example.asking(prompt).encode(tokenizer)], target, padding=0)


def _gradio() -> Any:
    try:
        import gradio
    except ImportError as error:
        raise ImportError("the demo needs Gradio 6: pip install 'gradio>=6,<7'") from error
    return gradio
