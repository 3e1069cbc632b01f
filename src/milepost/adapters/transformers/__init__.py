"""`milepost.attach` for `transformers.Trainer`."""
