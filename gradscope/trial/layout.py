"""Where things lie in the scratch folder of one trial. Both sides of the process boundary read this."""

from __future__ import annotations

import os

VARIABLE = "GRADSCOPE_TRIAL"  # holds the trial's folder; its parent is shared by all the trials of one command
STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def shadow_path(folder: str, real_path: str) -> str:
    drive, rest = os.path.splitdrive(real_path)
    return os.path.join(folder, "files", drive.strip("\\/:"), rest.lstrip(os.sep))


def losses_folder(folder: str) -> str:
    """Has a file for each rank, with a line `iteration loss` for each backward call."""
    return os.path.join(folder, "losses")


def folder_list(folder: str) -> str:
    """Names the real folders that the trial made, each followed by a zero byte."""
    return os.path.join(folder, "folders")
