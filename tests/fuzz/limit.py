"""A limit on the processor's time for one program, so that a hang or an exponential walk is a failure."""

import contextlib
import faulthandler
import os
import threading
import time

MOST_SECONDS = 120


@contextlib.contextmanager
def limited(what, seconds=MOST_SECONDS):
    """Ends the process, since nothing can interrupt LLVM or XLA."""
    done, end = threading.Event(), time.process_time() + seconds

    def watch():
        while not done.wait(seconds / 100):
            if time.process_time() > end:
                print(f"# {what} takes more than {seconds} s of the processor", flush=True)
                faulthandler.dump_traceback()
                os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
