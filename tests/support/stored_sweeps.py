"""Sweeps that are written by hand, for those who read them."""

from milepost.core.store.sweeps import Score, Sweep, SweepFolder, Trial


def sweep_of(settings, *trials, mode="min", **fields):
    """Each trial is its values, and then its score at step 30, or else its fields."""
    made = []
    for number, (*values, outcome) in enumerate(trials):
        if not isinstance(outcome, dict):
            outcome = {"state": "completed", "step": 30, "score": Score(30, outcome)}
        made.append(Trial(f"s-{number}", dict(zip(settings, values, strict=True)), **outcome))
    return Sweep("s", 1.0, ["python", "train.py"], settings, "loss", mode, trials=made, **fields)


def store(root, sweep):
    folder = SweepFolder(root, sweep.name)
    folder.path.mkdir(parents=True, exist_ok=True)
    folder.lock.acquire()
    folder.write(sweep)
    folder.lock.release()
    return folder
