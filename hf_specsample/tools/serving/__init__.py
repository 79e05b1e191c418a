"""An OpenAI-compatible server: routes on an event loop, and one worker that runs the model."""
