"""The sources of draft tokens, one to a file, and the rows that they continue."""
