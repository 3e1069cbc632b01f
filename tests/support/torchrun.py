"""The `torchrun` command, for `launch`."""

from torch.distributed.run import main

main()
