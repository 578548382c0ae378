"""Weight files and their checksums."""
