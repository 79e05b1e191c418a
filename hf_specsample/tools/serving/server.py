"""Running the routes beside the worker, and ending both."""

import signal
import socket
import threading

import uvicorn
from starlette.types import ASGIApp

from .worker import Worker, log


class Server:
    def __init__(self, app: ASGIApp, worker: Worker, listener: socket.socket) -> None:
        config = uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none", proxy_headers=False)
        self._web, self._worker, self._listener = uvicorn.Server(config), worker, listener

    def run(self) -> None:
        """The model stays on this thread, which loaded it: OpenMP slows down once a second thread has a team too."""
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, lambda *_: self.drain())
            # A shell starts a background job with SIGINT ignored, yet whoever sends that means it to stop.
            signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=self._serve, name="routes", daemon=True).start()  # Ctrl-C does not wait for it
        log.info("Ready.")
        self._worker.run()

    def drain(self) -> None:
        """Take no more requests. `run` returns once the others have their replies."""
        self._web.should_exit = True

    def _serve(self) -> None:
        try:
            self._web.run([self._listener])
        finally:
            self._worker.stop()
