"""One model behind `score` and `rewind`."""
