"""Epochs with a scheduler and a validation: a classifier of digits. The lines marked `# +` adopt Milepost."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import milepost  # +


class Shifted(Dataset):
    """Moves each image sideways by up to one pixel."""

    def __init__(self, images, labels):
        self.images = images
        self.labels = labels

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index].roll(int(torch.randint(-1, 2, ())), -1), self.labels[index]


@torch.no_grad()
def accuracy(model, loader):
    model.eval()
    return sum((model(x).argmax(1) == y).sum() for x, y in loader) / len(loader.dataset)


def main():
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    labels = torch.tensor(digits.target)
    loader = DataLoader(Shifted(images[:1500], labels[:1500]), batch_size=50, shuffle=True, num_workers=1)
    held_out = DataLoader(TensorDataset(images[1500:], labels[1500:]), batch_size=100)
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2), nn.Linear(576, 10)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=10)

    sums = milepost.Values(loss=0.0)  # +
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "sums": sums}  # +
    with milepost.start("epochs", state=state, save_every=20) as run:  # +
        for epoch in run.epochs(10):  # +
            model.train()
            sums.loss = 0.0
            for x, y in run.batches(loader):  # +
                loss = F.cross_entropy(model(x), y)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                sums.loss += loss.item()
                run.log({"loss": loss})  # +
            scheduler.step()
            scores = {"mean_loss": sums.loss / len(loader), "val/accuracy": accuracy(model, held_out)}
            run.log(scores)  # +
            print(f"epoch {epoch}: accuracy {scores['val/accuracy']:.3f}")


if __name__ == "__main__":
    main()
