"""Notebooks: the `%load_ext gradscope` extension, and running an .ipynb file under `gradscope trace`."""
