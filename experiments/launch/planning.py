"""From what the user typed to a checked config, before anything is created."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sacred import Experiment
from sacred.config.utils import undogmatize

from milepost.core.errors import UsageError, concerning, suggest
from milepost.core.store.plain_data.plain import ABSENT, differences, flatten, to_plain
from milepost.core.store.plain_data.redaction import redact
from milepost.core.training.config import LABEL_KEYS, Config, MethodConfig
from milepost.core.training.config_checks import dotted_keys
from milepost.experiments.launch.choices import with_choices
from milepost.experiments.launch.config_files import REQUESTS, is_config_file, nested, parse_value, read_config_file
from milepost.experiments.launch.config_layers import (
    Layer,
    check_own_groups,
    check_removals,
    config_class,
    is_own_key,
    merge,
    stack,
    typed_config,
)
from milepost.experiments.launch.request import Request, parse_request, restore_request
from milepost.experiments.launch.stored_secrets import require_secrets, with_secrets
from milepost.experiments.launch.trust import check_targets
from milepost.observers.outlets.mirrors import NO_MIRRORS, ChosenMirrors


@dataclass(frozen=True)
class Plan:
    request: Request
    config: Config
    layers: Sequence[Layer] = ()
    mirrors: ChosenMirrors = NO_MIRRORS

    def with_values(self, values: Mapping[str, Any]) -> "Plan":
        config = typed_config(
            type(self.config), merge(self.config.model_dump(), values), self.layers, self.request.stored
        )
        return replace(self, config=config)

    def require_unchanged(self, *keys: str) -> None:
        """Refuse a change to keys that only act before step 1, which a fork could not apply."""
        stored = self.request.stored
        source = self.request.source
        if stored is None or source is None:
            return
        for change in differences(stored, to_plain(self.config, "the config")):
            if change.key in keys and change.old is not ABSENT:  # A run may be older than a key.
                raise UsageError(
                    f"run {source.name!r} was started with {change.key}={change.old!r}, not {change.new!r}. "
                    "That acts before step 1, so not even a fork can change it. Start a new run under another name.",
                    keys=[change.key],
                )


def make_plan(
    experiment: Experiment,
    model: type[MethodConfig],
    root: Path,
    names: Sequence[str],
    updates: Mapping[str, Any],
    complete: Callable[[dict[str, Any], Request, Sequence[Layer]], dict[str, Any]],
    mirrors: ChosenMirrors,
) -> Plan:
    """The stored config or else the script's defaults; then named configs, files and `updates`, in that order."""
    last = Layer("the command line", nested(dict(updates), "the command line"))
    defaults = _defaults(experiment, {})
    schema = config_class(model, defaults)
    groups = {"trainer.callbacks", *(key.rpartition(".")[0] for key in (*dotted_keys(schema), *flatten(defaults)))}
    files = [Layer(name, read_config_file(Path(name), groups)) for name in names if is_config_file(name)]
    named: list[Layer] = []
    for name in names:
        if not is_config_file(name):
            values = _named_config(experiment, name, fixed=stack([*files, last]), preset=merge(defaults, stack(named)))
            named.append(Layer(f"the named config {name}", values, is_preset=True))
    layers = [*named, *files, last]
    given = stack(layers)
    if mirrors.restorer is not None:
        restore_request(mirrors.restorer, root, given)
    with concerning(*REQUESTS):
        request = parse_request(root, given)
    given = {key: value for key, value in given.items() if key not in REQUESTS}
    for key in LABEL_KEYS:  # They were read as text, which the script's own `group = 8` is not.
        if isinstance(given.get(key), str) and not isinstance(defaults.get(key, ""), str):
            given[key] = parse_value(given[key])
    if request.source is not None:
        manifest = request.source.manifest()
        if manifest.method != experiment.path:
            raise UsageError(
                f"run {request.source.name!r} belongs to the experiment {manifest.experiment!r}",
                keys=["name", *REQUESTS],
            )
    if request.stored is None:
        # As in Sacred, the script derives its other defaults from the values that its own keys were given.
        own = {key: value for key, value in given.items() if is_own_key(key, defaults)}
        base = _defaults(experiment, own)
    else:
        base = with_secrets(request.stored, defaults)
    values = with_choices(merge(base, given), model, base, layers, is_stored=request.stored is not None)
    if request.stored is not None:
        require_secrets(values, given, defaults)
    if request.source is not None:
        check_targets(values, request.source, [defaults, *(layer.values for layer in layers)])
    # Only the script can say which groups are open, since a stored config has them filled.
    declared = merge(defaults, stack(named))
    for layer in (*files, last):
        check_own_groups(layer.values, declared, layer.source)
    check_removals(layers, defaults, request.stored)
    config = typed_config(schema, complete(values, request, layers), layers, request.stored)
    return Plan(request, config, layers, mirrors)


def _defaults(experiment: Experiment, fixed: dict[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for scope in experiment.configurations:
        values = merge(values, _evaluate(scope, fixed, values, "the script's config"))
    return values


def _evaluate(scope: Any, fixed: dict[str, Any], preset: dict[str, Any], source: str) -> dict[str, Any]:
    """What one of Sacred's config functions or dicts sets. A function's arguments come from `preset`."""
    arguments = {key: preset[key] for key in getattr(scope, "args", ()) if key in preset}
    values = undogmatize(dict(scope(fixed=copy.deepcopy(fixed), preset=copy.deepcopy(arguments))))
    return nested({key: value for key, value in values.items() if key != "__doc__"}, source)


def _named_config(experiment: Experiment, name: str, fixed: dict[str, Any], preset: dict[str, Any]) -> dict[str, Any]:
    if name not in experiment.named_configs:
        if os.path.exists(name):
            raise UsageError(f"{name} is no config file: its name must end in .yaml, .yml, .json or .toml")
        raise UsageError(f"there is no named config {redact(name)!r}.{suggest(name, experiment.named_configs)}")
    scope = experiment.named_configs[name]
    # Plain top-level values are fixed as in Sacred, so that what a named config derives from them follows.
    plain = {key: value for key, value in fixed.items() if not isinstance(value, dict) and key in preset}
    return _evaluate(scope, plain, preset, f"the named config {name}")
