"""The processes of a launch script or Slurm job, with their addresses."""

import json
import re
from dataclasses import dataclass, field

import yaml

from mmref.tools.catalogue import Pitfall
from mmref.tools.render import engine
from mmref.tools.render.options import Options
from mmref.tools.render.placement import Slot, place
from mmref.tools.render.words import Expand

MODEL, LISTEN, PORT, ARGUMENTS = map(Expand, ("$MODEL", "$LISTEN", "$PORT", "$@"))

# The shares of a GPU's memory for an encoder and its host. Dynamo's vLLM encoder takes the first by default.
GUEST_MEMORY, HOST_MEMORY = "0.2", "0.7"

# SGLang's flags under which a worker has several torch stores, or one that spans hosts.
OWN_STORE = "--(dp|data-parallel|nnodes|dist-init)"
BROKER = """
import sys, zmq
context = zmq.Context()
context.rcvhwm = context.sndhwm = 100_000
inlet, outlet = context.socket(zmq.XSUB), context.socket(zmq.XPUB)
inlet.bind(sys.argv[1] + "-in")
outlet.bind(sys.argv[1] + "-out")
zmq.proxy(inlet, outlet)
"""


@dataclass
class PlacedProcess:
    comment: str
    command: tuple[str, ...]
    argv: list[str]
    env: dict[str, str] = field(default_factory=dict)
    slot: Slot | None = None
    url: str = ""  # of a worker that is an HTTP server


class LaunchPlan:
    """`waves` start in order, each once the servers of the one before answer."""

    def __init__(self, options: Options, config_folder: str = "$state") -> None:
        self.options = options
        self.slots = place(options)
        self.nodes = 1 + max(slot.node for slot in self.slots)
        self.gpus = 1 + max(max(slot.gpus) for slot in self.slots)
        self.files: dict[str, str] = {}
        self.fault: Pitfall | None = None
        self.fix: list[str] = []
        self.waves: list[list[PlacedProcess]] = []
        self._config_folder = config_folder
        self.ports = 0
        self.ready_path = "/health"  # of a standalone deployment
        self.meets_in_files = False
        self.encoder_is_entry = any((hop.source, hop.target) == ("frontend", "E") for hop in options.deployment.flow)
        self._bind = "0.0.0.0" if self.nodes > 1 else "127.0.0.1"
        workers = [self._worker(slot) for slot in self.slots]
        if options.backend == "sglang" and self.nodes == 1:
            self._meet_in_files(workers)
        if options.standalone:
            self._standalone(workers)
        else:
            self._under_dynamo(workers)

    def _worker(self, slot: Slot) -> PlacedProcess:
        options, launcher, worker = self.options, self.options.launcher, slot.worker
        argv: list[str] = [launcher.model_flag, MODEL] if launcher.model_flag else [MODEL]
        for flag in worker.flags:
            argv += flag.argv if flag.value is None else (flag.name, self._value(flag.name, flag.value))
        argv += engine.parallelism(options, worker.stages)
        if options.backend == "mmref-dynamo":
            argv += ["--device", Expand("$DEVICE")]
        if slot.shared and worker.stages != "E":
            argv += [launcher.gpu_memory, HOST_MEMORY]
        elif slot.shared and options.standalone:
            argv += [launcher.gpu_memory, GUEST_MEMORY]
        if worker.engine:
            name = "decode" if worker.stages == "D" else "aggregated" if "D" in worker.stages else "prefill"
            argv += [launcher.engine_config, self._file(f"{name}.yaml", dict(worker.engine))]
        if options.format == "slurm":
            env = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, slot.gpus))}
        else:
            env = {"CUDA_VISIBLE_DEVICES": Expand(",".join(f"${{gpus[{gpu}]}}" for gpu in slot.gpus))}
        if worker.port_variable:
            env[worker.port_variable] = self._port()
        return PlacedProcess(f"{worker.stages} {worker.role}.", launcher.command, argv, env, slot)

    def _meet_in_files(self, workers: list[PlacedProcess]) -> None:
        for number, process in enumerate(workers):
            assert process.slot
            stages = process.slot.worker.stages
            # SGLang's encoders do not read the variable.
            if stages != "E" and not re.search(OWN_STORE, " ".join(self.options.extra.get(stages, ()))):
                process.env["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = Expand(f"${{store:+$store-{number}}}")
                self.meets_in_files = True

    def _value(self, flag: str, value: str) -> str:
        local = {
            "--kv-transfer-config": {"kv_buffer_device": "$DEVICE"},
            "--ec-transfer-config": {"ec_connector_extra_config": {"shared_storage_path": "$state"}},
        }
        return Expand(engine.compact(json.loads(value) | local[flag])) if flag in local else value

    def _finish(self, workers: list[PlacedProcess]) -> None:
        """Add the user's flags, which win over ours by coming later. Only a fix for wrong answers follows them."""
        for process in workers:
            assert process.slot
            extra = self.options.extra.get(process.slot.worker.stages, ())
            process.argv += [*extra, ARGUMENTS]
            if fault := engine.pitfall(self.options, process.slot.worker):
                self.fault, self.fix = fault, engine.mend(fault, extra)
                process.argv.append(Expand("${fix[@]}"))

    def _under_dynamo(self, workers: list[PlacedProcess]) -> None:
        if self.options.backend == "sglang" and self.options.pattern.groups[-1].stages == "D":
            for process in _hosting("P", workers):
                process.argv += ["--host", self._bind, "--disaggregation-bootstrap-port", self._port()]
        self._finish(workers)
        if self.nodes > 1:
            clients = Expand("http://0.0.0.0:$ETCD_PORT")
            etcd = ["--data-dir", Expand("$state/etcd"), "--listen-client-urls", clients]
            etcd += ["--advertise-client-urls", Expand("$ETCD_ENDPOINTS")]
            etcd += ["--listen-peer-urls", Expand(f"http://127.0.0.1:{self._port()}")]
            self.waves.append(
                [PlacedProcess("Workers find each other in etcd.", ("etcd",), etcd, url="$ETCD_ENDPOINTS")]
            )
        front = ["--http-host", LISTEN, "--http-port", PORT]
        wave = [PlacedProcess("The OpenAI API.", ("python", "-m", "dynamo.frontend"), front), *workers]
        if self.nodes == 1:
            why = "Relays Dynamo's events. With no broker, each publisher binds every interface."
            wave.insert(0, PlacedProcess(why, ("python", "-c", BROKER), [Expand("$events")]))
        self.waves.append(wave)

    def _standalone(self, workers: list[PlacedProcess]) -> None:
        backend = self.options.backend
        encoders = [process for process in workers if process.slot and process.slot.worker.stages == "E"]
        language = workers[len(encoders) :]
        alone = len(language) == 1 and not (encoders and backend == "vllm")
        for process in workers:
            assert process.slot
            if alone and process is language[0]:
                process.argv += ["--host", LISTEN, "--port", PORT]
                continue
            host, port = f"${{nodes[{process.slot.node}]}}" if self.nodes > 1 else "127.0.0.1", self._port()
            process.argv += ["--host", self._bind, "--port", port]
            process.url = Expand(f"http://{host}:{port}")
            if self.nodes > 1 and process.slot.worker.port_variable:
                process.env["VLLM_NIXL_SIDE_CHANNEL_HOST"] = Expand(host)
        if backend == "sglang" and encoders:
            for process in _hosting("P", language):
                process.argv += ["--encoder-urls", *_urls(encoders), "--encoder-bootstrap-port", self._port()]
        routers = [] if alone else [self._router(encoders, language)]
        self._finish(workers)
        self.waves = [wave for wave in (encoders, language, routers) if wave]

    def _router(self, encoders: list[PlacedProcess], language: list[PlacedProcess]) -> PlacedProcess:
        backend, comment = self.options.backend, "The OpenAI API."
        decodes = _hosting("D", language)
        prefills = language[: -len(decodes)]
        if backend == "trtllm":
            config: dict[str, object] = {"hostname": "$LISTEN", "port": "$PORT", "backend": "pytorch"}
            for key, servers in (("context_servers", prefills), ("generation_servers", decodes)):
                addresses = [url.removeprefix("http://") for url in _urls(servers)]
                config[key] = {"num_instances": len(servers), "urls": addresses}
            return PlacedProcess(comment, ("trtllm-serve", "disaggregated"), ["-c", self._file("router.yaml", config)])
        argv: list[str] = ["--host", LISTEN, "--port", PORT]
        if backend == "vllm" and encoders:
            for name, servers in (("encode", encoders), ("prefill", prefills), ("decode", decodes)):
                argv += [f"--{name}-servers-urls", Expand(",".join(_urls(servers))) if servers else "disable"]
            return PlacedProcess(comment, ("python", Expand("$PROXY")), argv)
        argv += ["--prometheus-host", "127.0.0.1", "--prometheus-port", self._port()]
        if backend == "sglang":
            self.ready_path = "/readiness"  # its /health answers before it has a worker
        if prefills:
            argv.append("--pd-disaggregation" if backend == "sglang" else "--vllm-pd-disaggregation")
            for process in prefills:
                argv += ["--prefill", process.url]
                if backend == "sglang":
                    argv.append(self._port())
                    process.argv += ["--disaggregation-bootstrap-port", argv[-1]]
            argv += [word for url in _urls(decodes) for word in ("--decode", url)]
        else:
            argv += ["--worker-urls", *_urls(decodes)]
        command = ("python", "-m", "sglang_router.launch_router") if backend == "sglang" else ("vllm-router",)
        return PlacedProcess(comment, command, argv)

    def _port(self) -> Expand:
        offset, self.ports = self.ports, self.ports + 1
        return Expand(f"$((WORKER_PORT + {offset}))" if offset else "$WORKER_PORT")

    def _file(self, name: str, content: dict[str, object]) -> Expand:
        self.files[name] = yaml.safe_dump(content, sort_keys=False)
        return Expand(f"{self._config_folder}/{name}")


def _hosting(stage: str, processes: list[PlacedProcess]) -> list[PlacedProcess]:
    return [process for process in processes if process.slot and stage in process.slot.worker.stages]


def _urls(processes: list[PlacedProcess]) -> list[str]:
    return [process.url for process in processes]
