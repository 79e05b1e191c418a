"""Showing text to people. What comes from a file, a name or a model is never taken as markup or as a command."""
