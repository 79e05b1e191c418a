"""Where draft tokens come from, and how many to ask for."""
