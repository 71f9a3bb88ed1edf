"""A program: it reads a config.json on stdin, has transformers build the model without weights, and prints the shapes.

It runs apart, so that a hostile config can be stopped, and no rank keeps PyTorch's memory, threads or logging.
"""

import json
import os
import resource
import signal
import sys
from pathlib import Path
from typing import Any

# With a head before without, and whole before the text part alone.
_KINDS = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "CAUSAL_LM", "PRETRAINING")


def main(cpu_seconds: int, memory_bytes: int) -> None:
    answer_file = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a library prints must not mix with the answer
    sys.addaudithook(_refuse_network)
    import torch
    import transformers.modeling_utils

    _limit(cpu_seconds, memory_bytes)  # only now, as the cost of the imports is not the config's doing
    answer: dict[str, Any]
    try:
        keys = json.load(sys.stdin, object_hook=_harmless)
        if model_class := _model_class(transformers, keys):
            with torch.device("meta"):
                model = model_class(model_class.config_class.from_dict(keys))
            answer = {"shapes": {name: list(each.shape) for name, each in model.named_parameters()}}  # tied ones once
        else:
            answer = {"unknown_to": transformers.__version__}
    except MemoryError:
        answer = {"out_of_memory": True}
    except Exception as error:  # each model checks its keys in its own way
        answer = {"error": f"{type(error).__name__}: {error}"}
    with answer_file:
        json.dump(answer, answer_file)


def _refuse_network(event: str, _: object) -> None:
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise PermissionError("the model asks for the network")


def _limit(cpu_seconds: int, memory_bytes: int) -> None:
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # its signal ends even a long call into C, and leaves no core
    most = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize() + memory_bytes
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if soft == resource.RLIM_INFINITY or most < soft:
        resource.setrlimit(resource.RLIMIT_DATA, (most, hard))


def _harmless(keys: dict[str, Any]) -> Any:
    """Without the keys that name code to load. None of them changes a shape."""
    if keys.keys() == {"__float__"}:  # how transformers saves an infinity
        return float(keys["__float__"])
    return {
        key: value
        for key, value in keys.items()
        if key not in ("auto_map", "quantization_config") and "_implementation" not in key
    }


def _model_class(transformers: Any, keys: dict[str, Any]) -> Any:
    from transformers.models.auto import modeling_auto

    names = list(keys.get("architectures") or [])
    for table in (*(f"MODEL_FOR_{kind}_MAPPING_NAMES" for kind in _KINDS), "MODEL_MAPPING_NAMES"):
        names.append(getattr(modeling_auto, table).get(keys.get("model_type")))
    for name in names:
        found = getattr(transformers, name, None) if isinstance(name, str) else None
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) and found.config_class:  # type: ignore[attr-defined]
            return found
    return None


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
