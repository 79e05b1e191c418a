"""The command and what it runs: the server, bench and the Hub export."""
