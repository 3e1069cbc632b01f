"""The outlet that sends alerts to the services of `MILEPOST_ALERT_URL`."""
