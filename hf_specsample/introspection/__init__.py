"""Looking at a user's modules, and running them otherwise, without changing them."""
