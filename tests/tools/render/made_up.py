"""A backend that does not exist, defined as a real one is."""

from mmref.tools.catalogue import MODALITIES, Backend, Deployment, Encoding, Flag, Launcher, Support, WorkerRole
from mmref.tools.catalogue.launching import Gateway, Kubernetes, Refusal, Shell, Wiring
from mmref.topology import PATTERNS


def _deployments(standalone):
    return tuple(
        Deployment(
            "acme",
            pattern,
            Support(),
            tuple(WorkerRole(stages, "works", (Flag("--role", stages, "picks stages"),)) for stages in pattern.workers),
            media=dict.fromkeys(MODALITIES, Encoding(pattern.workers[0], Support())),
            standalone=standalone,
        )
        for pattern in PATTERNS
    )


ACME = Backend(
    name="acme",
    title="Acme",
    distribution="acme-engine",
    version="7.1",
    model="acme/model",
    launcher=Launcher(("python", "-m", "dynamo.acme"), "--weights", "--shards"),
    deployments=_deployments(False),
    inputs={},
    standalone_launcher=Launcher(("acme", "up"), "", "--shards"),
    standalone=_deployments(True),
    refuses={"share_gpus": Refusal("Acme takes whole GPUs", "leave out --share-gpus")},
    shell=Shell(one_host="export ACME_HOST=127.0.0.1"),
    wiring=Wiring(router=Gateway(("acme-router",), "--split", "/ready")),
    kubernetes=Kubernetes(frontend_env={"ACME_MODE": "on"}),
)
