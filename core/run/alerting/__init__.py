"""Alerts: what raises one, and which of them are news."""
