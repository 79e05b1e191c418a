"""The Gradio demo, for examples/gradio_demo.py and for an exported Space."""

from .app import main

__all__ = ["main"]
