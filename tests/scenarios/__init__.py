"""Features mixed at random, against plain `generate`. A few seeds run with the tests, and many by `make scenarios`."""
