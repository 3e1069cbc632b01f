"""The journal: the files that hold an attempt's points."""
