"""Calls a served model over gRPC. It needs only NumPy and tritonclient."""

import queue
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tritonclient.grpc as grpc
from tritonclient.utils import np_to_triton_dtype


def tensors(inputs: Mapping[str, Any]) -> list[grpc.InferInput]:
    arrays = {name: np.atleast_1d(value) for name, value in inputs.items()}
    return [
        grpc.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        for name, x in arrays.items()
    ]


def infer(
    client: grpc.InferenceServerClient, model: str, inputs: Mapping[str, Any], **options: Any
) -> dict[str, Any]:
    result = client.infer(model, tensors(inputs), **options)
    return {output.name: result.as_numpy(output.name) for output in result.get_response().outputs}


def stream(address: str, model: str, **inputs: Any) -> Iterator[int]:
    """A generator's tokens, as they come. Closing the iterator cancels the request."""
    responses: queue.Queue[tuple[Any, Any]] = queue.Queue()
    with grpc.InferenceServerClient(address) as client:
        client.start_stream(lambda result, error: responses.put((result, error)))
        has_ended = False
        try:
            client.async_stream_infer(model, tensors(inputs), enable_empty_final_response=True)
            while not has_ended:
                result, error = responses.get()
                has_ended = error is not None or result.as_numpy("token") is None
                if error is not None:
                    raise error
                if not has_ended:
                    yield result.as_numpy("token").item()
        finally:
            client.stop_stream(cancel_requests=not has_ended)
