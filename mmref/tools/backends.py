"""Where each backend is defined. The command line reads the names from here, without loading the catalogue."""

DEFINITIONS = {
    "vllm": "mmref.tools.catalogue.vllm:VLLM",
    "sglang": "mmref.tools.catalogue.sglang:SGLANG",
    "trtllm": "mmref.tools.catalogue.trtllm:TRTLLM",
    "mmref": "mmref.tools.catalogue.own:MMREF",
    "mmref-dynamo": "mmref.tools.catalogue.own:MMREF_DYNAMO",
}
