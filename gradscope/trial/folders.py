"""A folder that the program makes is also made in its real place, where native code and other programs look for it."""

from __future__ import annotations

import os
import shutil
import tempfile
from contextlib import suppress

from gradscope.trial import layout


def provide_folder(trial_folder: str, real_path: str) -> None:
    """Make the real folder until the trial ends. One that exists already is not the trial's to remove."""
    with suppress(OSError):
        os.mkdir(real_path)
        with open(layout.folder_list(trial_folder), "ab") as file:
            file.write(os.fsencode(real_path) + b"\0")


def withdraw_folders(trial_folder: str) -> list[str]:
    """Remove the trial's real folders, and return a message for each that was not empty.

    Their files are moved and never deleted, since a program outside the trial may have put them there.
    """
    try:
        with open(layout.folder_list(trial_folder), "rb") as file:
            folders = [os.fsdecode(name) for name in file.read().split(b"\0")[:-1]]
    except FileNotFoundError:
        return []
    for folder in reversed(folders):
        with suppress(OSError):
            os.rmdir(folder)
    messages = []
    for folder in folders:
        if os.path.isdir(folder):
            try:
                moved = shutil.move(folder, tempfile.mkdtemp(prefix="gradscope-kept-"))
                messages.append(f"the trial made {folder}, and files were written there directly. It is now {moved}")
            except OSError as error:
                messages.append(f"the trial made {folder}, which could not be removed: {error}")
    return messages
