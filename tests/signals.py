"""Signals for a child process. Windows sends them only through a console, which CI may lack."""

import signal
import sys

GENTLE = getattr(signal, "SIGBREAK", signal.SIGTERM)

# For the start of the child's program, which then raises a signal itself once a file names it.
RECEIVER = """
import pathlib, signal, sys, threading, time
def receive(note=pathlib.Path({note!r})):
    while not (note.exists() and (number := note.read_bytes())):
        time.sleep(0.01)
    signal.raise_signal(number[0])
threading.Thread(target=receive, daemon=True).start()
"""


def receiver(folder):
    return RECEIVER.format(note=str(folder / "signal")) if sys.platform == "win32" else ""


def send(process, folder, number):
    if sys.platform == "win32":
        (folder / "signal").write_bytes(bytes([number]))
    else:
        process.send_signal(number)
