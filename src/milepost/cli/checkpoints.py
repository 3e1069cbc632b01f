"""The commands that use a checkpoint: `sample` and `export`. They find it before torch is imported, which is slow."""

from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from milepost.cli.destination import destination, destination_folder
from milepost.cli.options import OwnMethod, OwnNet, Reference, Root, root_of
from milepost.cli.output import say, warn
from milepost.core.errors import UsageError
from milepost.core.store.checkpoints.holding import holding


class Library(StrEnum):
    """The first is written by analysis/scoring/pipelines.py, the others by core/checkpoint/pretrained/folders.py."""

    DIFFUSERS = "diffusers"
    TRANSFORMERS = "transformers"
    PEFT = "peft"


def sample(
    context: typer.Context,
    reference: Reference,
    n: Annotated[int, typer.Option("--n", "-n", min=1, metavar="N", help="How many images.")] = 160,
    out: Annotated[
        Path,
        typer.Option(
            "--out", "-o", metavar="FILE", help="An .npz of images and labels, or a .png with a grid of the first."
        ),
    ] = Path("samples.png"),
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="Chooses the noise.")] = 0,
    steps: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The sampler's steps. Default: as configured.")
    ] = None,
    weights: Annotated[
        str | None, typer.Option(metavar="NAME", help="net, teacher or an EMA's name. Default: the EMA, else net.")
    ] = None,
    method: OwnMethod = None,
    net: OwnNet = None,
    root: Root = None,
) -> None:
    """Draw images from a checkpoint of a generative method."""
    from milepost.analysis.reading.lookup import checkpoint_named

    if out.suffix.lower() not in (".npz", ".png"):
        raise UsageError(f"cannot write samples to {out}: the name must end in .npz or .png")
    target = destination(out)
    with holding(partial(checkpoint_named, root_of(context, root), reference)) as path:
        from milepost.analysis.scoring.sampling import sample_checkpoint, save_samples
        from milepost.core.methods.stored import OwnClasses

        samples = sample_checkpoint(path, n, seed, steps, weights, OwnClasses(method, net))
    save_samples(samples, target)
    if not samples.images.isfinite().all():
        warn("warning: the samples have values that are not finite; the run may have diverged")
    say(f"Wrote {out}, drawn with the {samples.weights} weights of step {samples.step}")


def export(
    context: typer.Context,
    reference: Reference,
    out: Annotated[
        Path, typer.Argument(metavar="OUT", help="A .pth, .safetensors or .h5 file; with --as, a new folder.")
    ],
    module: Annotated[
        str | None,
        typer.Option(
            "--module",
            "--weights",
            metavar="NAME",
            help="Only this module. A .safetensors and a diffusers pipeline always hold one: by default the EMA.",
        ),
    ] = None,
    library: Annotated[
        Library | None,
        typer.Option("--as", case_sensitive=False, help="Write a folder that this library's from_pretrained loads."),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="With --as diffusers, the sampler's steps. Default: as configured."),
    ] = None,
    method: OwnMethod = None,
    net: OwnNet = None,
    root: Root = None,
) -> None:
    """Convert a checkpoint for other tools, or pack it with its config and curves into one .h5 file."""
    from milepost.analysis.reading.lookup import checkpoint_named

    if steps is not None and library is not Library.DIFFUSERS:
        raise UsageError("--steps is only for --as diffusers: no other export has a sampler")
    with holding(partial(checkpoint_named, root_of(context, root), reference)) as path:
        if library is Library.DIFFUSERS:
            target = destination_folder(out)

            from milepost.analysis.scoring.pipelines import export_pipeline
            from milepost.core.methods.stored import OwnClasses

            exported = export_pipeline(path, target, module, steps, OwnClasses(method, net))
            say(
                f"Wrote {out} with the {exported.weights} weights of step {exported.step}. "
                f"Called with num_inference_steps={exported.steps}, it gave this method's samples "
                f"to within {255 * exported.difference:.2g} of 255 levels"
            )
            return
        if library is None:
            target = destination(out, is_export=True)

            from milepost.core.checkpoint.export import export_checkpoint

            export_checkpoint(path, target, module)
        else:
            target = destination_folder(out)

            from milepost.core.checkpoint.pretrained.folders import export_folder

            export_folder(path, target, library.value, module)
    say(f"Wrote {out} from {path}")
