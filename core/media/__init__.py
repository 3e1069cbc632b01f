"""Images, histograms and text as values to log."""
