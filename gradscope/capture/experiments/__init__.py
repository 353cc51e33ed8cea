"""The experiments of `gradscope check`. They cost time and may disturb the program, so they run only in a trial."""
