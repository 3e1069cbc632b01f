"""Which values to try: all of a grid, or what Optuna proposes within ranges."""

import itertools
import math
import random
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from milepost.analysis.sweeping.settings import Range, Setting

RANDOM_TRIALS = 8  # The first wave, which has nothing to learn from.
_MAX_REPEATS = 200  # After so many proposals in a row that are not new, the space counts as used up.

Values = dict[str, str]


def grid(lists: Mapping[str, Sequence[str]], count: int, seed: int) -> list[Values]:
    """Every combination, the last key changing fastest, or else a sample of `count`. A larger sample extends it."""
    size = math.prod(map(len, lists.values()))
    if count >= size:
        return [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]
    generator = random.Random(seed)
    chosen: dict[tuple[str, ...], None] = {}
    while len(chosen) < count:
        chosen[tuple(generator.choice(values) for values in lists.values())] = None
    return [dict(zip(lists, values, strict=True)) for values in chosen]


def wave_of(number: int) -> range:
    """The trials that are proposed together with this one, from the scores of all before them.

    Waves follow from the numbers alone, so that neither `--jobs` nor a kill changes what is tried.
    """
    wave = range(RANDOM_TRIALS)
    while number not in wave:
        wave = range(wave.stop, wave.stop + max(wave.stop // 4, 4))
    return wave


def propose(
    settings: Mapping[str, Setting], tried: Sequence[Values], losses: Sequence[float], seed: int
) -> list[Values]:
    """The rest of the wave that follows `tried`. `losses` are those of the trials before that wave.

    The study is built anew each time, so the sweep's record is all there is to keep.
    """
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    wave = wave_of(len(tried))
    space = {key: _distribution(settings[key]) for key in sorted(settings)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=RANDOM_TRIALS,
            seed=random.Random(f"{seed} {wave.start}").getrandbits(32),
            multivariate=True,
            constant_liar=True,  # So that the trials of one wave keep apart.
        )
    study = optuna.create_study(sampler=sampler)
    for values, loss in zip(tried[: wave.start], losses, strict=True):
        params = {key: _parameter(settings[key], values[key]) for key in space}
        if None not in params.values():  # Else it is from before the settings were changed.
            study.add_trial(optuna.trial.create_trial(params=params, distributions=space, value=loss))

    known = list(tried)
    repeats = 0
    while len(known) < wave.stop and repeats < _MAX_REPEATS:
        asked = study.ask(space).params
        values = {}
        for key, setting in settings.items():
            values[key] = asked[key]
            if isinstance(setting, Range):
                values[key] = setting.text(asked[key])
        if values in known:
            repeats += 1
        else:
            known.append(values)
            repeats = 0
        if repeats == _MAX_REPEATS // 10:  # It keeps returning to the best of a few whole numbers.
            study.sampler = optuna.samplers.RandomSampler(seed=len(known))
    return known[len(tried) :]


def _distribution(setting: Setting) -> Any:
    from optuna import distributions

    if not isinstance(setting, Range):
        return distributions.CategoricalDistribution(setting)
    if setting.is_whole:
        return distributions.IntDistribution(int(setting.low), int(setting.high), log=setting.is_log)
    return distributions.FloatDistribution(setting.low, setting.high, log=setting.is_log)


def _parameter(setting: Setting, text: str) -> float | str | None:
    """None if the setting has no such value."""
    if not isinstance(setting, Range):
        return text if text in setting else None
    try:
        number = int(text) if setting.is_whole else float(text)
    except ValueError:
        return None
    if setting.low <= number <= setting.high:
        return number
    return None
