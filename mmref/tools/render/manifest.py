"""A DynamoGraphDeployment, for Dynamo's Kubernetes operator."""

import math
import re
from typing import Any

import yaml

from mmref.tools.catalogue import WorkerRole, release, versions
from mmref.tools.render import engine
from mmref.tools.render.options import Options, refuse

# By stages: the component's name, and its type for the operator.
COMPONENTS = {
    "E": ("encode", "worker"),
    "EP": ("prefill", "prefill"),
    "P": ("prefill", "prefill"),
    "D": ("decode", "decode"),
    "PD": ("worker", "worker"),
    "EPD": ("worker", "worker"),
}


class Quoted(str):
    """Text that a user may have typed. Kubernetes reads more as numbers and booleans than PyYAML does: 1e4, 09, y."""


class _Dumper(yaml.SafeDumper):
    def represent_quoted(self, text: Quoted) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", str(text), style="'")


_Dumper.add_representer(Quoted, _Dumper.represent_quoted)


def manifest(options: Options) -> str:
    if engine.chat_template(options):
        refuse(
            "Dynamo's frontend fails on media with this model's chat template, and a manifest cannot carry another",
            "--format slurm, or --extra '--custom-jinja-template FILE' with a file in the image",
        )
    workers, kubernetes = options.deployment.workers, options.engine.kubernetes
    env = [{"name": name, "value": value} for name, value in kubernetes.frontend_env.items()]
    frontend = _component(options, "frontend", "frontend", 1, "dynamo.frontend", {"env": env} if env else {})
    document = {
        "apiVersion": "nvidia.com/v1beta1",
        "kind": "DynamoGraphDeployment",
        "metadata": {"name": f"{options.backend}-{options.pattern.file_name.replace('_', '-')}"},
        "spec": {
            # The operator knows only the backends whose images NVIDIA publishes.
            **({"backendFramework": options.backend} if kubernetes.published_image else {}),
            "components": [frontend, *(_worker(options, worker) for worker in workers)],
        },
    }
    notes = [f"{options.pattern} on {release(options.backend)}. A gated model needs HF_TOKEN in hf-token-secret."]
    if not (kubernetes.published_image or options.image):
        notes += [f"{_image(options)} stands for an image that you build, with {kubernetes.contents}."]
    for worker in workers:
        if (fault := engine.pitfall(options, worker)) and not engine.affects(fault, options.model):
            flag, value = engine.fix(fault, ())
            notes += [f"If the model is a {' or '.join(fault.architectures)},", f"give encode {flag} '{value}'."]
    text = yaml.dump(document, Dumper=_Dumper, sort_keys=False, width=math.inf)
    return "".join(f"# {note}\n" for note in notes) + text


def _worker(options: Options, worker: WorkerRole) -> dict[str, Any]:
    extra = options.extra.get(worker.stages, ())
    args = [options.launcher.model_flag, options.model, *worker.argv, *engine.parallelism(options, worker.stages)]
    name, kind = COMPONENTS[worker.stages]
    if worker.engine:
        args += [options.launcher.engine_json, engine.compact(dict(worker.engine))]
    if options.engine.wiring.bootstrap_port_flag and kind == "prefill":
        args += ["--host", "0.0.0.0"]  # where decode pods reach the bootstrap server
    args += extra
    if (fault := engine.pitfall(options, worker)) and engine.affects(fault, options.model):
        args += engine.fix(fault, extra)

    gpus = options.gpus(worker.stages)
    nodes = math.ceil(gpus / options.gpus_per_node)
    if gpus % nodes:
        even = f"--tp {worker.stages}={nodes * options.gpus_per_node}"
        refuse(f"{gpus} GPUs do not spread evenly over {nodes} nodes", even)
    if nodes > 1 and not re.fullmatch(r"[\w@+=:,./-]+", options.model):
        refuse("the operator may start a worker that spans nodes through a shell", "a model path with plain characters")
    container = {
        # Kubernetes substitutes $(NAME) in arguments, and reads $$ as one dollar sign.
        "args": [Quoted(word.replace("$", "$$")) for word in args],
        "resources": {"limits": {"nvidia.com/gpu": str(gpus // nodes)}},
    }
    replicas = options.pattern.group_of(worker.stages[0]).replicas
    component = _component(options, name, kind, replicas, options.launcher.command[-1], container)
    return component | ({"multinode": {"nodeCount": nodes}} if nodes > 1 else {})


def _image(options: Options) -> str:
    if options.image:
        return options.image
    if published := options.engine.kubernetes.published_image:
        return f"{published}:{versions(options.backend)['ai-dynamo']}"
    return f"{options.engine.distribution}:local"


def _component(
    options: Options, name: str, kind: str, replicas: int, module: str, container: dict[str, Any]
) -> dict[str, Any]:
    version, image = versions(options.backend)["ai-dynamo"], _image(options)
    main = {
        "name": "main",
        "image": Quoted(image),
        "envFrom": [{"secretRef": {"name": "hf-token-secret", "optional": True}}],
        "command": ["python3", "-m", module],
        **container,
    }
    # The operator reads Dynamo's version from the image's tag, unless it is told.
    tagged = options.engine.kubernetes.published_image and re.search(r":v?\d+\.\d+\.\d+$", image)
    return {
        "name": name,
        "type": kind,
        "replicas": replicas,
        **({} if tagged else {"runtimeVersionOverride": version}),
        "podTemplate": {"spec": {"containers": [main]}},
    }
