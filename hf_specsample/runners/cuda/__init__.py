"""The cuda runner, and what else only a GPU needs."""
