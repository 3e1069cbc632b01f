"""A script's command line: Sacred's usage, with our values, errors and exit codes."""

import pdb
import sys
import traceback
from typing import Any

from docopt import DocoptExit, docopt
from sacred import Experiment
from sacred.run import Run
from sacred.utils import ensure_wellformed_argv, print_filtered_stacktrace

from milepost.core.errors import MilepostError, UsageError
from milepost.core.store.plain_data.redaction import redact
from milepost.experiments.launch.config_layers import parse_arguments
from milepost.experiments.launch.planning import naming_files


def run_command_line(experiment: Experiment, argv: Any) -> Run:
    """Run what the words ask for. A failure ends the process, unless `--debug` lets it through."""
    short_usage, usage, internal_usage = experiment.get_usage()
    try:
        options = docopt(internal_usage, [str(word) for word in ensure_wellformed_argv(argv)[1:]], default_help=False)
    except DocoptExit:
        print(f"{short_usage}\nmilepost: error: these arguments do not fit the usage; see --help", file=sys.stderr)
        sys.exit(UsageError.exit_code)
    try:
        if problem := experiment._check_command(options["COMMAND"] or experiment.default_command):
            raise UsageError(redact(problem.removeprefix("Error: ")))
        if experiment._handle_help(options, usage):
            sys.exit()
        updates, names = parse_arguments(options["UPDATE"])
        with naming_files(names, updates):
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
        sys.exit(getattr(error, "exit_code", 1))
