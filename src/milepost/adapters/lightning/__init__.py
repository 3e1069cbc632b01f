"""`milepost.attach` for `lightning.Trainer`, and for `pytorch_lightning.Trainer`, whose classes are copies of those."""
