"""FID and KID against a whole data set, in bounded memory, with the images shared among ranks."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from milepost.core.data.images import Images, spread
from milepost.core.errors import UsageError
from milepost.core.notices import logger
from milepost.core.rng import derive_seed, private_rng
from milepost.observers.feature_file import Check, FeatureFile, cache_path
from milepost.observers.inception import Inception, quantised, torch_fidelity
from milepost.observers.team import Team

PAPERS_SAMPLES = 50_000
_KID_SUBSETS = 100
_KID_SUBSET_SIZE = 1000
_KID_SEED = 2020  # torch-fidelity's, so that the subsets are its own too.
_AT_ONCE = 32  # Images, between two looks at the stop signals.
_MOST_HASHED_WHOLE = 2**16
_HASHED_OTHERWISE = 2**12

Source = Callable[[range], Tensor]  # The images with these indices.


def fid_name(label: str, count: int, kind: str = "fid") -> str:
    """Only the papers' weights and count get the bare name, so values that cannot be compared never share a curve."""
    name = f"eval/{kind}{label}"
    return name if count == PAPERS_SAMPLES else f"{name}_n{count}"


def is_fid_name(name: str | None, count: int) -> bool:
    """Whether it is that of an FID of `count` samples, with any weights."""
    return name is not None and re.sub(r"_custom_[0-9a-f]{8}", "", name) == fid_name("", count)


def frechet_and_kernel_distance(samples: FeatureFile, real: FeatureFile, check: Check) -> tuple[float, float]:
    """By torch-fidelity's formulas, in float64. Both are NaN if any feature is not finite."""
    fidelity = torch_fidelity()
    moments = [samples.moments(), real.moments()]
    if not all(np.isfinite(one["sigma"]).all() for one in moments):
        return math.nan, math.nan
    fid = fidelity.metric_fid.fid_statistics_to_metric(*moments, verbose=False)[fidelity.KEY_METRIC_FID]

    # Its own loop over the subsets would want all features in memory.
    size = min(_KID_SUBSET_SIZE, samples.count, real.count)
    generator = np.random.RandomState(_KID_SEED)
    estimates = []
    for _ in range(_KID_SUBSETS):
        check()
        subsets = [side.rows(generator.choice(side.count, size, replace=False)) for side in (samples, real)]
        estimates.append(fidelity.metric_kid.kernel_mmd(*subsets))
    return fid, float(np.mean(estimates))


class FidScorer:
    """Every rank extracts the features of its share of the images. The first keeps them, and computes the scores."""

    def __init__(self, dataset: Any, extractor: Inception, device: torch.device | str = "cpu") -> None:
        if len(dataset) < 2:
            raise UsageError(f"FID needs at least 2 real images, not {len(dataset)}")
        self._dataset = dataset
        self._extractor = extractor
        self._device = device
        self._real: FeatureFile | None = None  # On the first rank, from the first score on.
        self._stamp = None
        if isinstance(dataset, Images) and len(dataset) > _MOST_HASHED_WHOLE:
            # Taken now, since an archive that is held in memory may be replaced before the first score.
            self._stamp = dataset.stamp()
        quantised(self._read([0]))  # Images that it cannot take are refused before any training.

    def __call__(self, source: Source, count: int, batch_size: int, team: Team) -> dict[str, float]:
        """The scores of `count` samples. `source` is asked for the same batches, however many ranks there are."""
        if not team.lead(lambda: self._real is not None):
            self._find_real(team)
        samples = self._features(source, count, batch_size, team)

        def distances() -> tuple[float, float]:
            assert samples is not None and self._real is not None
            return frechet_and_kernel_distance(samples, self._real, team.check)

        fid, kid = team.lead(distances)
        label = self._extractor.label
        return {fid_name(label, count): fid, fid_name(label, count, "kid"): kid}

    def _find_real(self, team: Team) -> None:
        key = self._key(team)
        count = len(self._dataset)

        def open_cached() -> bool:
            self._real = FeatureFile.cached(key, count, self._extractor.width, team.check)
            return self._real is not None

        if team.lead(open_cached):
            return
        logger.info(f"FID needs the features of all {count:,} real images once. They are kept in {cache_path(key)}")
        real = self._features(self._read, count, _AT_ONCE, team)

        def keep() -> None:
            assert real is not None
            real.keep(key, team.check)

        team.lead(keep)
        self._real = real

    def _key(self, team: Team) -> str:
        """A hash of the extractor, and of the images as it gets them.

        Decoding a million images would cost as much as the cache saves, so there the files' stamp stands for most.
        """
        count = len(self._dataset)
        digest = xxhash.xxh3_128(f"{self._extractor.identity} {count}".encode())
        if self._stamp is not None:
            digest.update(self._stamp.encode())
            count = _HASHED_OTHERWISE
        indices = spread(len(self._dataset), count)
        for part in team.parts(len(indices), _AT_ONCE):
            own = b""
            if part:
                pixels = quantised(self._read(indices[part.start : part.stop])).contiguous().numpy()
                own = repr(pixels.shape).encode() + xxhash.xxh3_128_digest(pixels.data)
            digest.update(b"".join(team.share(own)))
        return digest.hexdigest()

    def _read(self, indices: range | list[int]) -> Tensor:
        if not indices:
            return torch.empty(0)
        with private_rng(derive_seed(indices[0])):  # A data set may augment.
            return torch.stack([self._dataset[index]["real"].cpu() for index in indices])

    def _features(self, source: Source, count: int, batch_size: int, team: Team) -> FeatureFile | None:
        """None on all ranks but the first."""
        file = FeatureFile.temporary(count, self._extractor.width) if team.first else None
        with self._extractor.on(self._device) as extract:
            for part in team.parts(count, batch_size):
                team.check()  # Under FSDP, sampling would wait for ever for a rank that has failed.
                images = source(part)
                for offset in range(0, min(batch_size, count), _AT_ONCE):
                    few = images[offset : offset + _AT_ONCE]
                    own = extract(few).numpy() if len(few) else None
                    for start, rows in team.share((part.start + offset, own)):
                        if file is not None and rows is not None:
                            file.write(start, rows)

        def write_moments() -> None:
            assert file is not None
            file.write_moments(team.check)

        team.lead(write_moments)
        return file
