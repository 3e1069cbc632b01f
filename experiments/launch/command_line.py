"""A script's command line: Sacred's usage, with our values, errors and exit codes."""

import pdb
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from docopt import DocoptExit, docopt
from sacred import Experiment
from sacred.run import Run
from sacred.utils import ensure_wellformed_argv, print_filtered_stacktrace

from milepost.core.errors import MilepostError, UsageError
from milepost.core.store.plain_data.plain import flatten
from milepost.core.store.plain_data.redaction import redact
from milepost.experiments.launch.config_files import is_config_file, read_config_file
from milepost.experiments.launch.config_layers import parse_arguments

_MOST_NOTES = 5


def run_command_line(experiment: Experiment, argv: Any) -> Run:
    """Run what the words ask for. A failure ends the process, unless `--debug` lets it through."""
    short_usage, usage, internal_usage = experiment.get_usage()
    words = [str(word) for word in ensure_wellformed_argv(argv)[1:]]
    try:
        options = docopt(internal_usage, words, default_help=False)
    except DocoptExit:
        print(f"{short_usage}\nmilepost: error: these arguments do not fit the usage; see --help", file=sys.stderr)
        sys.exit(UsageError.exit_code)
    try:
        problem = experiment._check_command(options["COMMAND"] or experiment.default_command)
        if problem:
            raise UsageError(redact(problem.removeprefix("Error: ")))
        if experiment._handle_help(options, usage):
            sys.exit()
        updates, names = parse_arguments(options["UPDATE"])
        with _naming_files(names, updates):
            return experiment.run(options["COMMAND"], updates, names, options=options)
    except Exception as error:
        if options["--debug"]:
            raise
        if options["--pdb"]:
            traceback.print_exc()
            pdb.post_mortem()
        elif isinstance(error, MilepostError):
            print(f"milepost: error: {error}", file=sys.stderr)
        else:
            print_filtered_stacktrace()
        if isinstance(error, MilepostError):
            sys.exit(error.exit_code)
        sys.exit(1)


@contextmanager
def _naming_files(names: Sequence[str], updates: Mapping[str, Any]) -> Iterator[None]:
    """Add to a refusal which file set the keys that it is about. Code that finds a value impossible cannot know."""
    try:
        yield
    except UsageError as error:
        set_in = _files_that_set(error.keys, names, updates)
        notes = [f"{key} is set in {name}" for key, name in set_in.items()]
        if notes:
            error.args = ("\n  ".join([str(error), *notes[:_MOST_NOTES]]),)
        raise


def _files_that_set(keys: Sequence[str], names: Sequence[str], updates: Mapping[str, Any]) -> dict[str, str]:
    """For each value under `keys` that came from a file, the name of that file. Of two files the later counts."""
    if not keys:
        return {}
    set_in = {}
    for name in filter(is_config_file, names):
        with suppress(UsageError):  # The file may have changed since the launch read it.
            for given, value in flatten(read_config_file(Path(name))).items():
                if any(_sets(given, value, key) for key in keys):
                    set_in[given] = name
    replaced = flatten(updates)
    return {given: name for given, name in set_in.items() if given not in replaced}


def _sets(given: str, value: Any, key: str) -> bool:
    if isinstance(value, list) and key.startswith(f"{given}."):
        return True  # Callbacks may be given as a list, whose entries have no dotted keys.
    return fnmatchcase(given, key) or fnmatchcase(given, f"{key}.*")
