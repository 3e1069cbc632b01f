"""Turning users' values into JSON data that holds no secret."""
