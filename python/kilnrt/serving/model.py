"""What Triton's Python back end loads. src/kilnrt/serving/triton_config.cpp writes the configuration."""

import json
from pathlib import Path
from typing import Any

from ..engine import load
from ..errors import Error
from ..generation.generator import Generator
from .batches import Batches
from .sequences import Sequences
from .streams import Streams


class TritonPythonModel:
    """One instance of a model, in a process of its own."""

    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        device = f"cuda:{args['model_instance_device_id']}" if args["model_instance_kind"] == "GPU" else "cpu"
        threads = int(config["parameters"].get("threads", {}).get("string_value", 0))
        loaded = load(
            Path(args["model_repository"], args["model_version"], "model.kiln"), device, threads=threads
        )
        self._handler: Batches | Sequences | Streams
        if isinstance(loaded, Generator):
            self._handler = Streams(loaded)
        elif not loaded.info["state"]:
            self._handler = Batches(loaded, config["max_batch_size"] > 0)
        elif sequences := config.get("sequence_batching"):
            self._handler = Sequences(loaded, int(sequences["max_sequence_idle_microseconds"]) / 1e6)
        else:
            raise Error("the engine has state, so its configuration needs sequence_batching")

    def execute(self, requests: list[Any]) -> list[Any] | None:
        return self._handler.execute(requests)

    def finalize(self) -> None:
        if isinstance(self._handler, Streams):
            self._handler.finish()
