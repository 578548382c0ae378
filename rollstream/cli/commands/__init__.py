"""One module for each command. It calls the library and prints the result."""
