"""One module for each file or folder format, and the `registry` that lists them. TSV and CSV are in `readers.text`."""
