"""The Open Inference Protocol, as NVIDIA's Python client speaks it."""

import re

import grpc
import ml_dtypes
import numpy as np
import pytest
from tritonclient.grpc import (
    InferenceServerClient,
    InferInput,
    InferRequestedOutput,
    service_pb2,
    service_pb2_grpc,
)
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from harness import ROOT, Server, eventually

LOGITS = np.random.default_rng(0).standard_normal((4, 3)).astype(np.float32)
LABELS = np.array([0, 2, 1, 2])
LOSS = {"input": LOGITS, "target": LABELS}


def infer(triton, op, arrays, outputs=(), **keywords):
    inputs = [
        InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
        for name, array in arrays.items()
    ]
    for each, array in zip(inputs, arrays.values(), strict=True):
        each.set_data_from_numpy(array)
    return triton.infer(op, inputs, outputs=[InferRequestedOutput(n) for n in outputs], **keywords)


def names(result):
    return [output.name for output in result.get_response().outputs]


@pytest.fixture
def send(server, client):
    """For what the client's classes cannot say."""
    with grpc.insecure_channel(server.address) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        yield lambda op, **fields: stub.ModelInfer(
            service_pb2.ModelInferRequest(model_name=op, **fields)
        )


@pytest.mark.parametrize("smoothing", [0.25, "0.25"])
def test_a_loss_and_its_gradient_have_the_bits_of_our_own_protocol(triton, client, smoothing):
    parameters = {"label_smoothing": smoothing, "pool": "b"}
    outputs = ["grad.input", "output"]
    result = infer(
        triton,
        "cross_entropy",
        LOSS,
        outputs,
        parameters=parameters,
        request_id="7",
        priority=1,
        timeout=9,
    )
    ours = client.compute("cross_entropy", LOSS, {"label_smoothing": 0.25}, wrt=["input"])
    assert names(result) == outputs
    assert result.as_numpy("output").tobytes() == ours.output.tobytes()
    assert result.as_numpy("output").shape == ()
    assert np.array_equal(result.as_numpy("grad.input"), ours.grads["input"])
    response = result.get_response()
    assert (response.id, response.parameters["device"].string_param) == ("7", "cpu:1")
    assert response.model_version == str(ours.numerics_version)


def test_with_no_outputs_named_all_come_back_and_wrt_adds_gradients(triton):
    extras = ["extra.sum", "extra.denominator", "extra.correct"]
    assert sorted(names(infer(triton, "cross_entropy", LOSS))) == sorted(["output", *extras])
    result = infer(triton, "cross_entropy", LOSS, ["output"], parameters={"wrt": "input, input"})
    assert names(result) == ["output", "grad.input"]


def test_a_resident_table_is_looked_up_and_differentiated(triton, client):
    table = np.arange(12, dtype=np.float32).reshape(4, 3)
    client.put("table", table, device="cpu:1")
    rows, resident = {"input": np.array([3, 0], np.uint8)}, {"resident.weight": "table"}
    result = infer(triton, "embedding", rows, parameters=resident)
    assert np.array_equal(result.as_numpy("output"), table[[3, 0]])

    backward = {**rows, "grad_output": table[:2]}
    result = infer(triton, "embedding", backward, ["grad.weight"], parameters=resident)
    assert result.as_numpy("grad.weight").tolist() == [[3, 4, 5], [0] * 3, [0] * 3, [0, 1, 2]]

    elsewhere = {**resident, "device": "cpu:0"}
    with pytest.raises(InferenceServerException, match="'weight' is on cpu:1"):
        infer(triton, "embedding", rows, parameters=elsewhere)
    copied = infer(triton, "embedding", rows, parameters={**elsewhere, "on_mismatch": "copy"})
    assert copied.get_response().parameters["device"].string_param == "cpu:0"


@pytest.mark.parametrize(
    ("arrays", "keywords", "says"),
    [
        ({"target": LABELS + 1}, {}, "'target'[1] is 3"),
        ({"target": LABELS[:3]}, {}, "'target'"),
        ({"target": np.array([b"a"] * 4, object)}, {}, "'target' has the datatype 'BYTES'"),
        ({}, {"parameters": {"reducton": "sum"}}, "did you mean 'reduction'?"),
        ({}, {"parameters": {"label_smoothing": "much"}}, "'label_smoothing' is 'much'"),
        ({}, {"parameters": {"resident.weight": "gone"}}, "'gone'"),
        ({}, {"parameters": {"pool": 1}}, "'pool' is 1, but must be a string"),
        ({}, {"parameters": {"on_mismatch": "move"}}, "'error' or 'copy'"),
        ({}, {"outputs": ["loss"]}, "no output 'loss'"),
        ({}, {"outputs": ["extra.summ"]}, "did you mean 'extra.sum'?"),
        ({}, {"outputs": ["grad.target"]}, "gradient of 'target'"),
        ({}, {"model_version": "99"}, "no version '99'"),
    ],
)
def test_an_error_names_the_argument_and_the_fix_in_its_message(triton, arrays, keywords, says):
    with pytest.raises(InferenceServerException) as caught:
        infer(triton, "cross_entropy", {**LOSS, **arrays}, **keywords)
    assert says in caught.value.message()
    assert "Fix: " in caught.value.message()


def test_every_op_is_a_model_that_runs_as_its_metadata_says(triton, client):
    types = {"FP32": np.float32, "INT64": np.int64}
    for op in client.describe().ops:
        assert triton.is_model_ready(op)
        metadata, config = triton.get_model_metadata(op), triton.get_model_config(op).config
        assert [(i.name, i.dims) for i in config.input] == [
            (i.name, i.shape) for i in metadata.inputs
        ]
        arrays = {i.name: np.zeros([2] * len(i.shape), types[i.datatype]) for i in metadata.inputs}
        if op == "batch_hard_triplet_loss":
            arrays = {"input": LOGITS, "target": LABELS % 2}
        if "weight.0" in arrays:  # The lengths are those of two features.
            arrays["weight.1"] = arrays["weight.0"]
            arrays["lengths"][:, 0] = 1
        arrays.pop("per_sample_weights", None)  # They need mode="sum".
        (declared,), output = metadata.outputs, infer(triton, op, arrays).as_numpy("output")
        assert (types[declared.datatype], len(declared.shape)) == (output.dtype, output.ndim)
    assert not triton.is_model_ready("softmax")
    with pytest.raises(InferenceServerException, match="did you mean 'kl_div'"):
        triton.get_model_metadata("kldiv")


@pytest.mark.parametrize(
    ("datatype", "field"),
    [
        *[(f"INT{bits}", "int_contents") for bits in (8, 16, 32)],
        *[(f"UINT{bits}", "uint_contents") for bits in (8, 16, 32)],
        *[(name, f"{name.lower()}_contents") for name in ("INT64", "UINT64", "BOOL")],
    ],
)
def test_typed_contents(send, datatype, field):
    lengths = {"name": "lengths", "datatype": datatype, "shape": [3]}
    response = send("lengths_to_offsets", inputs=[{**lengths, "contents": {field: [1, 0, 1]}}])
    assert np.frombuffer(response.raw_output_contents[0], np.int64).tolist() == [0, 1, 1, 2]


def test_bfloat16_travels_as_raw_bytes(send):
    table = np.array([[1.5], [-3]], ml_dtypes.bfloat16)
    inputs = [
        {"name": "input", "datatype": "INT8", "shape": [1]},
        {"name": "weight", "datatype": "BF16", "shape": [2, 1]},
    ]
    response = send("embedding", inputs=inputs, raw_input_contents=[b"\1", table.tobytes()])
    assert response.outputs[0].datatype == "BF16"
    assert response.raw_output_contents == [table[1].tobytes()]


@pytest.mark.parametrize(
    ("tensor", "raw", "says"),
    [
        ({"contents": {"int_contents": [300]}}, [], "holds 300, which does not fit INT8"),
        ({"contents": {"int64_contents": [1]}}, [], "has 0 values in int_contents"),
        ({"contents": {"int_contents": [1]}}, [b"\1"], "beside raw_input_contents"),
        ({"datatype": "FP16"}, [], "is FP16, which has no field"),
        ({}, [b"\1", b"\1"], "has 2 entries, for 1 inputs"),
        ({}, [b"\1\1"], "has 2 bytes"),
        ({"parameters": {"region": service_pb2.InferParameter()}}, [b"\1"], "parameter 'region'"),
    ],
)
def test_malformed_inputs(send, tensor, raw, says):
    inputs = [{"name": "lengths", "datatype": "INT8", "shape": [1], **tensor}]
    with pytest.raises(grpc.RpcError, match=says) as caught:
        send("lengths_to_offsets", inputs=inputs, raw_input_contents=raw)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_the_message_limit_can_be_raised():
    large = {"input": np.ones(5 << 20, np.float32), "target": np.zeros(5 << 20, np.float32)}
    with (
        Server() as server,
        InferenceServerClient(server.address) as triton,
        pytest.raises(InferenceServerException, match="larger than max"),
    ):
        infer(triton, "mse_loss", large)
    with Server("--message_limit=64MiB") as server, InferenceServerClient(server.address) as triton:
        assert infer(triton, "mse_loss", large).as_numpy("output") == 1


def test_it_is_live_but_not_ready_after_sigterm():
    with Server("--shutdown_delay=1m") as server, InferenceServerClient(server.address) as triton:
        assert (triton.is_server_ready(), triton.get_server_metadata().name) == (True, "lossd")
        server.process.terminate()
        eventually(lambda: not triton.is_server_ready())
        assert (triton.is_server_live(), triton.is_model_ready("kl_div")) == (True, False)


def test_the_manuals_example(server, client):
    client.create("table", (10, 4), init="ones")
    (code,) = re.findall(
        r"^```python\n(.*?)^```", (ROOT / "docs/inference.md").read_text(), re.M | re.S
    )
    variables = {}
    exec(code.replace("127.0.0.1:50051", server.address), variables)
    assert (variables["gradient"].shape, variables["rows"].shape) == ((8, 5), (8, 4))
