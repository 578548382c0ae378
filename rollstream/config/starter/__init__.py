"""What `rollstream init` writes: the quickstart, or a recipe for the data that it is given."""
