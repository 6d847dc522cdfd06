"""The phases of `prepare`. They pass data through scratch files, so no task holds more than a small share."""
