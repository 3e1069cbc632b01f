"""The HTML report, and what it says about each run."""
