"""An OpenAI-compatible endpoint: transformers' own server, with a model that speculates."""
