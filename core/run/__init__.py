"""An open run: the attempt and its three parts, the step loop, the recorder and the checkpoints."""
