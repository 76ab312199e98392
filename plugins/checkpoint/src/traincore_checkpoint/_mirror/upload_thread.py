"""The thread that uploads: when it tries, when it tries again, and what it tells the user.

It has no queue. Each round lists the folder again, so an outage costs neither disk nor memory.
"""

import threading

import traincore
from traincore import Backoff, TraincoreError
from traincore_checkpoint._mirror.driver import Driver
from traincore_checkpoint._mirror.identity import MirrorConflictError
from traincore_checkpoint._mirror.upload import Uploader

FIRST_PAUSE = 1.0
_LONGEST_PAUSE = 60.0
_TIME_TO_EXIT = 0.2  # seconds for the thread to clean up once its call was ended


class UploadThread:
    """Runs an `Uploader` after each commit and once more at the end, and retries if it fails."""

    def __init__(self, uploader: Uploader, driver: Driver) -> None:
        self._uploader = uploader
        self._driver = driver
        self._problem: str | None = None
        self._has_work = threading.Event()
        self._closing = threading.Event()
        self._closed = threading.Event()
        self._has_work.set()
        self._thread = threading.Thread(target=self._run, name="traincore-mirror", daemon=True)
        self._thread.start()

    def notify(self) -> None:
        self._has_work.set()

    def close(self, timeout: float) -> None:
        self._closing.set()
        self._has_work.set()
        try:
            self._thread.join(min(timeout, threading.TIMEOUT_MAX))
        finally:
            timed_out = self._thread.is_alive()
            self._closed.set()
            self._driver.close()
            self._thread.join(_TIME_TO_EXIT)
            self._warn_of_missing(timed_out)

    def _run(self) -> None:
        backoff = Backoff(FIRST_PAUSE, _LONGEST_PAUSE)
        while not self._closed.is_set():
            self._has_work.wait()
            self._has_work.clear()
            is_last = self._closing.is_set()
            try:
                if is_last:
                    self._uploader.finish()
                else:
                    self._uploader.upload_round(self._can_wait)
            except MirrorConflictError as error:
                traincore.warn(f"mirroring has stopped, and training goes on. {error}")
                return
            except Exception as error:
                self._note_failure(error)
                self._has_work.set()
                if is_last:
                    self._closed.wait(FIRST_PAUSE)
                else:
                    self._closing.wait(backoff.next_pause())
            else:
                if self._problem is not None:
                    traincore.warn(f"the mirror {self._driver.url} works again.")
                self._problem = None
                backoff.reset()
                if is_last:
                    return

    def _can_wait(self, reasons: list[str]) -> bool:
        """Whether to skip an older checkpoint in this round, so that the newest goes first.

        One that is kept only as recent waits if a newer one was committed. All wait once the run
        is ending: the last round uploads them after the newest.
        """
        return self._closing.is_set() or (self._has_work.is_set() and reasons == ["last"])

    def _note_failure(self, error: Exception) -> None:
        if self._closed.is_set():  # `close` ended the call
            return
        problem = str(error) if isinstance(error, TraincoreError) else repr(error)
        if self._problem is None:
            traincore.warn(
                f"cannot upload to the mirror {self._driver.url} ({problem}). "
                "Checkpoints are still saved on disk, and the upload will be tried again."
            )
        self._problem = problem

    def _warn_of_missing(self, timed_out: bool) -> None:
        try:
            missing = self._uploader.describe_missing()
        except (OSError, TraincoreError) as error:
            missing = [f"whatever is new in the run's folder, which cannot be read ({error})"]
        if not missing:
            return
        newest = self._uploader.newest_mirrored()
        sentences = [
            f"not mirrored to {self._driver.url}: {', '.join(missing)}.",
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
