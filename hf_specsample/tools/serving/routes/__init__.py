"""One file for each of OpenAI's routes: its fields, and its answer."""
