"""`mmref render`."""

from typing import Annotated, Literal

import typer


def render(
    backend: Annotated[
        Literal["vllm", "sglang", "trtllm", "mmref", "mmref-dynamo"], typer.Option(case_sensitive=False)
    ],
    pattern: Annotated[str, typer.Option(help="EPD, E/PD, E/P/D or EP/D, with worker counts as in 2E/1P/1D.")],
    model: Annotated[str, typer.Option(help="A name on the Hugging Face Hub, or a folder.")],
    format: Annotated[
        Literal["sh", "slurm", "k8s"], typer.Option(help="A script for one host, a Slurm job or a manifest.")
    ] = "sh",
    standalone: Annotated[bool, typer.Option("--standalone", help="Use the engine's own servers, not Dynamo.")] = False,
    tp: Annotated[
        list[str] | None, typer.Option(help="GPUs for each worker: 2 for all but the encoders, or P=2,D=4.")
    ] = None,
    ep: Annotated[list[str] | None, typer.Option(help="Expert parallelism, written like --tp.")] = None,
    share_gpus: Annotated[bool, typer.Option("--share-gpus", help="Put encoders on prefill's GPUs.")] = False,
    gpus_per_node: Annotated[int, typer.Option(min=1, help="For Slurm and Kubernetes.")] = 8,
    container_image: Annotated[str, typer.Option("--container-image", "--image", help="Run in this image.")] = "",
    extra: Annotated[
        list[str] | None,
        typer.Option(help="Engine flags for every worker or, as in 'P: --enforce-eager', for one stage. May repeat."),
    ] = None,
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
