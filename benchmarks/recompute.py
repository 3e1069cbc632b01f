"""What `strategy.recompute` saves and costs in a forward and backward pass of deep models, on one CPU thread."""

import argparse
import copy
import statistics
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from milepost.core.networks.config import NetConfig
from milepost.core.networks.denoiser import build_denoiser
from milepost.core.training.strategies.recompute import apply_recompute

Loss = Callable[[nn.Module], Tensor]


class LiveBytes(TorchDispatchMode):
    """Counts the tensors that operators return, for as long as they live. Their inner workspace is not seen."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = _storages((args, kwargs))
        for address, storage in _storages(result).items():
            if address not in given:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)


def _storages(tree: Any) -> dict[int, torch.UntypedStorage]:
    storages = [leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
    return {storage.data_ptr(): storage for storage in storages}


def memory(net: nn.Module, loss: Loss) -> tuple[int, int]:
    """Bytes held at the end of the forward pass, and at the peak of both passes, beyond weights and gradients."""
    loss(net).backward()  # The gradients exist from here on.
    with LiveBytes() as live:
        value = loss(net)
        held = live.now
        value.backward()
    return held, live.peak


def cpu_seconds(net: nn.Module, loss: Loss) -> float:
    start = time.process_time()
    loss(net).backward()
    return time.process_time() - start


def compare(title: str, plain: nn.Module, loss: Loss, choices: list[bool | list[str]], rounds: int) -> None:
    nets = {"False": plain}
    for blocks in choices:
        nets[repr(blocks)] = copy.deepcopy(plain)
        apply_recompute(nets[repr(blocks)], blocks)
    sizes = {name: memory(net, loss) for name, net in nets.items()}
    times: list[Mapping[str, float]] = []
    for index in range(rounds):
        order = list(nets) if index % 2 else list(reversed(nets))
        times.append({name: cpu_seconds(nets[name], loss) for name in order})
    print(f"\n{title}: {statistics.median(one['False'] for one in times):.2f} s a pass without recompute\n")
    print("| strategy.recompute | held after forward | peak | time (quartiles) |\n|---|---|---|---|")
    for name, size in sizes.items():
        cells = [
            f"{one / 2**20:.0f} MiB, {one / base - 1:+.0%}" for one, base in zip(size, sizes["False"], strict=True)
        ]
        low, middle, high = statistics.quantiles([one[name] / one["False"] - 1 for one in times], n=4)
        print(f"| `{name}` | {' | '.join(cells)} | {middle:+.0%} ({low:+.0%} to {high:+.0%}) |", flush=True)


def unet(rounds: int) -> None:
    net = build_denoiser(NetConfig(img_resolution=16, model_channels=64, channel_mult=(1, 1), num_blocks=6))
    x, labels = torch.randn(8, 1, 16, 16), torch.arange(8)
    choices: list[bool | list[str]] = [True, ["*coder.0"], ["*coder.?.[024]"]]
    compare("U-Net, 24 blocks", net, lambda one: one(x, 1.0, labels).square().mean(), choices, rounds)


def transformer(rounds: int) -> None:
    layers = [
        nn.TransformerEncoderLayer(128, 4, 512, 0.0, "gelu", batch_first=True, norm_first=True) for _ in range(24)
    ]
    x = torch.randn(4, 128, 128)
    choices: list[bool | list[str]] = [True, ["?", "1?"], ["*[02468]"], ["*.self_attn"]]
    compare("Transformer, 24 layers", nn.Sequential(*layers), lambda one: one(x).square().mean(), choices, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="timed passes of each choice, taken in turn")
    rounds = parser.parse_args().rounds
    if rounds < 2:
        parser.error("--rounds must be at least 2")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, float32, CPU time of one thread, median of {rounds} rounds")
    unet(rounds)
    transformer(rounds)


if __name__ == "__main__":
    main()
