"""What raykg is compared with."""
