"""Runs that stock Sacred recorded."""
