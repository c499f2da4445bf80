"""Calls `gradhive serve` with one client. It runs in that client's environment, with no network.

Usage: serving_client.py CLIENT MODEL. It prints what each way of asking gave, as JSON.
"""

import asyncio
import json
import os
import subprocess
import sys

import numpy as np

ADDRESS = "127.0.0.1:8080"
TENSORS = {
    "user": ("BYTES", np.array([b"u3"], object)),
    "seen": ("INT32", np.array([[1, 2, 99]], np.int32)),
    "item": ("INT64", np.array([4, 5, 999])),
    "x": ("FP32", np.array([[0.5], [np.nan], [0.25]], np.float32)),
}


def token():
    """New headers each time, since the clients add their own to those that they are given."""
    return {"authorization": "Bearer hunter2"}


def tritonclient():
    import tritonclient.grpc
    import tritonclient.http
    from tritonclient.utils import InferenceServerException

    for name, module, form in [
        ("http", tritonclient.http, {}),
        ("json", tritonclient.http, {"binary_data": False}),
        ("grpc", tritonclient.grpc, {}),
    ]:
        client = module.InferenceServerClient(ADDRESS)
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("model", headers=token())
        assert not client.is_model_ready("other", headers=token())
        assert "gradhive" in str(client.get_server_metadata(headers=token()))
        assert "seen" in str(client.get_model_metadata("model", headers=token()))
        inputs = [module.InferInput(key, own.shape, kind) for key, (kind, own) in TENSORS.items()]
        for each, (_, values) in zip(inputs, TENSORS.values()):
            each.set_data_from_numpy(values, **form)
        outputs = [module.InferRequestedOutput(own, **form) for own in ("item", "probability")]
        result = client.infer("model", inputs, outputs=outputs, request_id="r1", headers=token())
        assert result.as_numpy("item").shape == (3, 32) and "r1" in str(result.get_response())
        assert "model_digest" in str(result.get_response())
        plain = client.infer("model", inputs, headers=token()).as_numpy("probability")
        assert (plain == result.as_numpy("probability")).all()
        for given, headers, told in [
            (inputs[1:], token(), "`user` is missing"),
            (inputs, {}, "token"),
        ]:
            try:
                client.infer("model", given, headers=headers)
                raise AssertionError("it was taken")
            except InferenceServerException as error:
                assert told in str(error), error
        yield name, plain.tolist()


async def kserve():
    from kserve import (
        InferenceGRPCClient,
        InferenceRESTClient,
        InferInput,
        InferRequest,
        RESTConfig,
    )

    def request(is_binary):
        inputs = [InferInput(key, list(own.shape), kind) for key, (kind, own) in TENSORS.items()]
        for each, (_, values) in zip(inputs, TENSORS.values()):
            each.set_data_from_numpy(values, binary_data=is_binary)
        return InferRequest("model", inputs)

    url, found = f"http://{ADDRESS}", {}
    v1, v2 = (InferenceRESTClient(RESTConfig(protocol=own)) for own in ("v1", "v2"))
    for client in (v1, v2):
        assert await client.is_server_live(url)
        assert await client.is_model_ready(url, "model", headers=token())
    assert await v2.is_server_ready(url)
    items = [{"item": 4, "x": 0.5}, {"item": 5, "x": None}, {"item": 999, "x": 0.25}]
    body = {"instances": [{"user": "u3", "seen": [1, 2, 99], **own} for own in items]}
    reply = await v1.infer(url, body, model_name="model", headers=token())
    found["v1"] = [own["probability"] for own in reply["predictions"]]
    grpc = InferenceGRPCClient(ADDRESS)
    assert await grpc.is_server_live() and await grpc.is_server_ready()
    assert await grpc.is_model_ready("model", headers=list(token().items()))
    for is_binary in (False, True):
        reply = await v2.infer(url, request(is_binary), model_name="model", headers=token())
        found[f"v2 {is_binary}"] = reply.outputs[0].as_numpy().tolist()
        reply = await grpc.infer(request(is_binary), headers=list(token().items()))
        found[f"grpc {is_binary}"] = reply.outputs[0].as_numpy().tolist()
    return found


command = ["gradhive", "serve", "--num-workers=1", f"--model={sys.argv[2]}"]
environment = {**os.environ, "GRADHIVE_TOKEN": "hunter2"}
with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
    try:
        assert any(line.startswith("serving") for line in server.stderr)
        print(
            json.dumps(asyncio.run(kserve()) if sys.argv[1] == "kserve" else dict(tritonclient()))
        )
    finally:
        server.kill()
