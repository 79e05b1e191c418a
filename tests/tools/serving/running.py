"""`hf-specsample serve` in a process of its own, on a free loopback port."""

import contextlib
import os
import queue
import re
import signal
import subprocess
import sys
import threading

PATIENCE = 600  # seconds: only a hang should reach it


class Server:
    def __init__(self, process):
        self.process, self._lines, self.seen = process, queue.Queue(), []
        threading.Thread(target=self._read, daemon=True).start()

    def expect(self, pattern):
        """The match in the next line of the log that has one."""
        while (line := self._lines.get(timeout=PATIENCE)) is not None:
            self.seen.append(line)
            if match := re.search(pattern, line):
                return match
        raise AssertionError(f"the server ended before it wrote {pattern!r}:\n{''.join(self.seen)}")

    def _read(self):
        for line in self.process.stdout:
            self._lines.put(line)
        self._lines.put(None)


@contextlib.contextmanager
def serving(*flags):
    command = [sys.executable, "-m", "hf_specsample.tools.cli", "serve", "--port", "0", *map(str, flags)]
    pipes = dict(stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    with subprocess.Popen(command, **pipes) as process:
        try:
            server = Server(process)
            server.url = server.expect(r"serve it at (\S+)")[1]
            server.expect("^Ready")
            yield server
        finally:
            process.send_signal(signal.SIGTERM if os.name == "nt" else signal.SIGINT)
            try:
                process.wait(PATIENCE)
            finally:
                process.kill()
