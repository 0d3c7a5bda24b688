"""`mmref render`."""

from typing import Annotated, Literal

import typer

from mmref.cli import _launch as launch


def render(
    backend: launch.BackendName,
    pattern: Annotated[str, typer.Option(help="EPD, E/PD, E/P/D or EP/D, with worker counts as in 2E/1P/1D.")],
    model: Annotated[str, typer.Option(help="A name on the Hugging Face Hub, or a folder.")],
    format: Annotated[
        Literal["sh", "slurm", "k8s"], typer.Option(help="A script for one host, a Slurm job or a manifest.")
    ] = "sh",
    standalone: launch.Standalone = False,
    tp: launch.TensorParallel = None,
    ep: launch.ExpertParallel = None,
    share_gpus: launch.ShareGpus = False,
    gpus_per_node: launch.GpusPerNode = 8,
    container_image: launch.ContainerImage = "",
    extra: launch.Extra = None,
) -> None:
    """Print a launch script, a Slurm job or a DynamoGraphDeployment."""
    from mmref.tools.render import Options, render
    from mmref.tools.render.options import extra_flags, sizes
    from mmref.topology import Pattern

    layout = Pattern.parse(pattern)
    options = Options(
        backend,
        layout,
        model,
        format,
        standalone,
        tp=sizes("--tp", tp or (), layout),
        ep=sizes("--ep", ep or (), layout),
        extra=extra_flags(extra or (), layout),
        share_gpus=share_gpus,
        gpus_per_node=gpus_per_node,
        image=container_image,
    )
    print(render(options), end="")
