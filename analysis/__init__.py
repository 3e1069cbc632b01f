"""Reading runs, from a folder or from MongoDB, and making sense of them."""
