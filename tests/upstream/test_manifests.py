"""Manifests against Dynamo's own schema and parsers.

DYNAMO_CRD names a copy of deploy/operator/config/crd/bases/nvidia.com_dynamographdeployments.yaml, from Dynamo's
repository. No wheel has it. The rules that it gives in CEL, and the operator's webhooks, are not run.
"""

import os
from pathlib import Path

import jsonschema
import pytest
import yaml

from mmref.maintain.examples import ENGINES
from mmref.maintain.snapshots.environments import verdicts
from mmref.tools.catalogue import BACKENDS
from mmref.tools.render import Options, render

pytestmark = pytest.mark.upstream

MODEL = "Qwen/Qwen3-VL-2B-Instruct"
DEPLOYMENTS = [each for engine in ENGINES for each in BACKENDS[engine].deployments if not each.one_host]


def closed(schema):
    """Refuse unknown fields, as `kubectl apply` does; plain JSON Schema lets them pass."""
    for child in (*schema.get("properties", {}).values(), *filter(None, [schema.get("items")])):
        closed(child)
    if "properties" in schema and not schema.get("x-kubernetes-preserve-unknown-fields"):
        schema.setdefault("additionalProperties", False)
    return schema


@pytest.fixture(scope="module")
def validate():
    if "DYNAMO_CRD" not in os.environ:
        pytest.skip("DYNAMO_CRD is not set")
    crd = yaml.load(Path(os.environ["DYNAMO_CRD"]).read_text(), yaml.CSafeLoader)["spec"]
    schemas = {
        (f"{crd['group']}/{each['name']}", crd["names"]["kind"]): closed(each["schema"]["openAPIV3Schema"])
        for each in crd["versions"]
        if each["served"] and not each.get("deprecated")
    }
    return lambda document: jsonschema.Draft4Validator(schemas[document["apiVersion"], document["kind"]]).validate(
        document
    )


@pytest.mark.parametrize("large", [False, True], ids=["plain", "across nodes"])
@pytest.mark.parametrize("deployment", DEPLOYMENTS, ids=lambda each: f"{each.backend} {each.pattern}")
def test_a_manifest_fits_the_crd(validate, deployment, large):
    more = {"tp": {deployment.workers[-1].stages: 16}, "image": "registry/mine:latest"} if large else {}
    validate(yaml.safe_load(render(Options(deployment.backend, deployment.pattern, MODEL, "k8s", **more))))


@pytest.mark.parametrize(("right", "wrong"), [("type: decode", "type: encode"), ("envFrom:", "envsFrom:")])
def test_a_planted_fault_does_not(validate, right, wrong):
    manifest = render(Options("vllm", BACKENDS["vllm"].deployment("EP/D").pattern, MODEL, "k8s"))
    with pytest.raises(jsonschema.ValidationError):
        validate(yaml.safe_load(manifest.replace(right, wrong)))


def test_the_real_parsers_accept_each_container():
    calls = []
    for each in DEPLOYMENTS:
        sizes = {each.workers[-1].stages: 2}
        options = Options(each.backend, each.pattern, BACKENDS[each.backend].model, "k8s", tp=sizes, ep=sizes)
        for component in yaml.safe_load(render(options))["spec"]["components"]:
            (container,) = component["podTemplate"]["spec"]["containers"]
            calls.append((container["command"][-1], container.get("args", []), {}))
    assert [(call, said) for call, said in zip(calls, verdicts(calls), strict=True) if said] == []
