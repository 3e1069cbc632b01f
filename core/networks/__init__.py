"""The networks that the methods train."""
