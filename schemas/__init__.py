"""The vocabulary: records, their wire format and the recipe."""
