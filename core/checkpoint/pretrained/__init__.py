"""Models of Transformers and PEFT: how a checkpoint describes them, and the folders that `from_pretrained` loads."""
