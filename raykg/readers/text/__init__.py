"""Text files: cutting them into blocks of whole lines, and reading TSV and CSV from those blocks."""
