"""Where a run is sent: Sacred, MongoDB, Omniboard, a bucket, W&B and TensorBoard."""
