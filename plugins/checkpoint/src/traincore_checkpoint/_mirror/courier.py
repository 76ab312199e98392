"""The thread that uploads: when it tries, when it tries again, and what it tells the user.

It has no queue. Each round looks at the folder afresh, so an outage costs neither disk nor memory.
"""

import threading

import traincore
from traincore import TraincoreError
from traincore_checkpoint._mirror.driver import Driver
from traincore_checkpoint._mirror.identity import ConflictError
from traincore_checkpoint._mirror.upload import Uploader

FIRST_PAUSE = 1.0
_LONGEST_PAUSE = 60.0
_TIME_TO_TIDY = 0.2


class Courier:
    def __init__(self, uploader: Uploader, driver: Driver) -> None:
        self._uploader = uploader
        self._driver = driver
        self._problem: str | None = None
        self._news = threading.Event()
        self._closing = threading.Event()
        self._closed = threading.Event()
        self._news.set()
        self._thread = threading.Thread(target=self._run, name="traincore-mirror", daemon=True)
        self._thread.start()

    def notify(self) -> None:
        self._news.set()

    def close(self, timeout: float) -> None:
        self._closing.set()
        self._news.set()
        try:
            self._thread.join(min(timeout, threading.TIMEOUT_MAX))
        finally:
            timed_out = self._thread.is_alive()
            self._closed.set()
            self._driver.close()
            self._thread.join(_TIME_TO_TIDY)
            self._sum_up(timed_out)

    def _run(self) -> None:
        pause = FIRST_PAUSE
        while not self._closed.is_set():
            self._news.wait()
            self._news.clear()
            is_last = self._closing.is_set()
            try:
                if is_last:
                    self._uploader.finish()
                else:
                    self._uploader.catch_up(self._can_wait)
            except ConflictError as error:
                traincore.warn(f"mirroring has stopped, and training goes on. {error}")
                return
            except Exception as error:
                self._note_failure(error)
                self._news.set()
                if is_last:
                    self._closed.wait(FIRST_PAUSE)
                else:
                    self._closing.wait(pause)
                    pause = min(2 * pause, _LONGEST_PAUSE)
            else:
                if self._problem is not None:
                    traincore.warn(f"the mirror {self._driver.url} works again.")
                self._problem, pause = None, FIRST_PAUSE
                if is_last:
                    return

    def _can_wait(self, reasons: list[str]) -> bool:
        """A newer checkpoint goes before one that is merely recent, and at the end before any."""
        return self._closing.is_set() or (self._news.is_set() and reasons == ["last"])

    def _note_failure(self, error: Exception) -> None:
        if self._closed.is_set():  # we ended the call ourselves
            return
        problem = str(error) if isinstance(error, TraincoreError) else repr(error)
        if self._problem is None:
            traincore.warn(
                f"cannot upload to the mirror {self._driver.url} ({problem}). "
                "Checkpoints are still saved on disk, and the upload will be tried again."
            )
        self._problem = problem

    def _sum_up(self, timed_out: bool) -> None:
        try:
            lacking = self._uploader.lacking()
        except (OSError, TraincoreError) as error:
            lacking = [f"whatever is new in the run's folder, which cannot be read ({error})"]
        if not lacking:
            return
        newest = self._uploader.newest_mirrored()
        sentences = [
            f"not mirrored to {self._driver.url}: {', '.join(lacking)}.",
            f"Its newest known checkpoint is {newest}."
            if newest
            else "It has no known checkpoint.",
        ]
        if timed_out:
            cause = f"The last error was: {self._problem}" if self._problem else "Time ran out"
            sentences.append(
                f"{cause}. Start the same command on this disk to upload the rest; "
                "Run(close_timeout=) sets how long the end of a run waits."
            )
        traincore.warn(" ".join(sentences))
