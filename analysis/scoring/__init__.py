"""Samples, scores and post-hoc EMAs from stored weights."""
