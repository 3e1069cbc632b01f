"""From what the user typed to a checked config, before anything is created."""

import copy
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sacred import Experiment
from sacred.config.utils import undogmatize

from milepost.core.errors import UsageError, suggest
from milepost.core.store.plain_data.plain import differences, flatten, to_plain
from milepost.core.store.plain_data.redaction import redact
from milepost.core.training.config import Config, MethodConfig
from milepost.core.training.config_checks import dotted_keys
from milepost.experiments.launch.config_files import REQUESTS, is_config_file, nested, read_config_file
from milepost.experiments.launch.config_layers import (
    Layer,
    check_own_groups,
    check_removals,
    config_class,
    merge,
    stack,
    typed_config,
)
from milepost.experiments.launch.request import Request, parse_request, restore_request
from milepost.experiments.launch.stored_secrets import require_secrets, with_secrets
from milepost.experiments.launch.trust import check_targets
from milepost.observers.outlets.bucket.restore import Restorer


@dataclass(frozen=True)
class Plan:
    request: Request
    config: Config
    layers: Sequence[Layer] = ()
    restorer: Restorer | None = None  # If the launch has a bucket.

    def with_values(self, values: Mapping[str, Any]) -> "Plan":
        config = typed_config(type(self.config), merge(self.config.model_dump(), values), self.layers)
        return replace(self, config=config)

    def require_unchanged(self, *keys: str) -> None:
        """Refuse a change to keys that only act before step 1, which a fork could not apply."""
        stored, source = self.request.stored, self.request.source
        if stored is None or source is None:
            return
        for change in differences(stored, to_plain(self.config, "the config")):
            if change.key in keys:
                raise UsageError(
                    f"run {source.name!r} was started with {change.key}={change.old!r}, not {change.new!r}. "
                    "That acts before step 1, so not even a fork can change it. Start a new run under another name."
                )


def make_plan(
    experiment: Experiment,
    model: type[MethodConfig],
    root: Path,
    names: Sequence[str],
    updates: Mapping[str, Any],
    complete: Callable[[dict[str, Any], Request], dict[str, Any]],
    restorer: Restorer | None = None,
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
    if restorer is not None:
        restore_request(restorer, root, given)
    request = parse_request(root, given)
    given = {key: value for key, value in given.items() if key not in REQUESTS}
    if request.source is not None and (manifest := request.source.manifest()).method != experiment.path:
        raise UsageError(f"run {request.source.name!r} belongs to the experiment {manifest.experiment!r}")
    if request.stored is None:
        own = {key: value for key, value in given.items() if key in defaults and key not in Config.model_fields}
        values = merge(_defaults(experiment, own), given)
    else:
        values = merge(with_secrets(request.stored, defaults), given)
        require_secrets(values, given, defaults)
    if request.source is not None:
        check_targets(values, request.source, [defaults, *(layer.values for layer in layers)])
    # Only the script can say which groups are open, since a stored config has them filled.
    declared = merge(defaults, stack(named))
    for layer in (*files, last):
        check_own_groups(layer.values, declared, layer.source)
    check_removals(layers, defaults, request.stored)
    return Plan(request, typed_config(schema, complete(values, request), layers), layers, restorer)


@contextmanager
def naming_files(names: Sequence[str], updates: Mapping[str, Any]) -> Iterator[None]:
    """Add to a refusal which file set the keys that it speaks of. Code that finds a value impossible cannot know."""
    try:
        yield
    except UsageError as error:
        message, files = str(error), [name for name in names if is_config_file(name)]
        if not any(str(Path(name)) in message for name in files):
            with suppress(UsageError):
                set_by = {
                    key: (name, value) for name in files for key, value in flatten(read_config_file(Path(name))).items()
                }
                notes = [
                    f"{key} is set in {name}"
                    for key, (name, value) in set_by.items()
                    if _speaks_of(message, key, value) and key not in flatten(updates)
                ]
                error.args = ("\n  ".join([message, *notes[:5]]),)
        raise


def _speaks_of(message: str, key: str, value: Any) -> bool:
    last = key.rpartition(".")[2]
    signs = [last if "_" in last else f"{last}=", *([key] if "." in key else [])]
    if isinstance(value, str):
        signs += [repr(value), *([value] if len(value) > 4 else [])]
    return any(re.search(rf"(?<!\w){re.escape(sign)}", message) for sign in signs)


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
