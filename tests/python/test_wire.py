"""The protocol, as a client that is not ours speaks it: rightly, and wrongly."""

import queue
import random

import grpc
import numpy as np
import pytest
from google.protobuf import descriptor_pool
from google.rpc import error_details_pb2, status_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import lossd
from harness import FIRST, eventually, memory_used, refused
from lossd.v1 import compute_pb2, errors_pb2, residents_pb2, tensor_pb2

SERVICE = "/lossd.v1.LossdService/"
LENGTHS = np.array([3, 4, 5]).tobytes()


@pytest.fixture
def channel(server, client):
    with grpc.insecure_channel(server.address) as opened:
        yield opened


def offsets_request(**tensor):
    tensor = {"dtype": tensor_pb2.D_TYPE_INT64, "shape": [3], **tensor}
    call = {"op": "lengths_to_offsets", "arguments": [{"name": "lengths", "tensor": tensor}]}
    return compute_pb2.ComputeRequest(calls=[call])


def header(**tensor):
    request = offsets_request(streamed=True, **tensor)
    return compute_pb2.ComputeStreamRequest(header=request).SerializeToString()


def chunk(data):
    return compute_pb2.ComputeStreamRequest(chunk=data).SerializeToString()


def put_header(name, size):
    tensor = {"dtype": tensor_pb2.D_TYPE_UINT8, "shape": [size], "streamed": True}
    put = {
        "naming": {"name": name, "replace": True},
        "tensor": tensor,
        "placement": {"device": FIRST.removesuffix(":0")},
    }
    return residents_pb2.PutTensorStreamRequest(header=put).SerializeToString()


def exchange(channel, messages, method="ComputeStream"):
    return list(channel.stream_stream(SERVICE + method)(iter(messages), timeout=60))


def details_of(failure):
    """By the name of their type."""
    status = status_pb2.Status.FromString(
        dict(failure.trailing_metadata())["grpc-status-details-bin"]
    )
    assert (status.code, status.message) == (failure.code().value[0], failure.details())
    return {detail.TypeName().rpartition(".")[2]: detail.value for detail in status.details}


def violation_of(failure):
    return errors_pb2.ErrorDetail.FromString(details_of(failure)["ErrorDetail"]).violations[0]


def test_chunks_may_be_cut_anywhere(channel):
    pieces = [LENGTHS[:1], b"", LENGTHS[1:13], LENGTHS[13:]]
    raw = exchange(channel, [header(), *map(chunk, pieces)])
    first, *rest = map(compute_pb2.ComputeStreamResponse.FromString, raw)
    assert first.header.results[0].output.streamed
    assert np.frombuffer(b"".join(m.chunk for m in rest), np.int64).tolist() == [0, 3, 7, 12]


@pytest.mark.parametrize(
    ("messages", "says"),
    [
        ([], "no header"),
        ([chunk(LENGTHS)], "not a header"),
        ([b"\xff\xff\xff"], "not a ComputeStreamRequest"),
        ([header(), chunk(LENGTHS[:9])], "after 9 of the 24 bytes of 'lengths'"),
        ([header(), chunk(LENGTHS + b"!")], "more bytes"),
        ([header(), header()], "not a chunk"),
        ([header(), b"\x12\x7fshort"], "not a chunk"),
        ([header(), b""], "not a chunk"),
        ([header(data=LENGTHS)], "streamed int64[3]"),
    ],
)
def test_a_badly_framed_stream_is_refused(channel, messages, says):
    with pytest.raises(grpc.RpcError) as caught:
        exchange(channel, messages)
    assert violation_of(caught.value).reason == "MALFORMED_TENSOR"
    assert says in caught.value.details()


@pytest.mark.parametrize(
    "tensor",
    [
        {"data": LENGTHS[:-1]},
        {"data": LENGTHS, "dtype": 0},
        {"data": LENGTHS, "dtype": 256 + tensor_pb2.D_TYPE_INT64},
        {"data": LENGTHS, "shape": [-3, -1]},
        {"streamed": True},
    ],
)
def test_a_malformed_tensor_is_named_in_the_standard_details(channel, tensor):
    with pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary(SERVICE + "Compute")(offsets_request(**tensor).SerializeToString())
    details = details_of(caught.value)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert error_details_pb2.ErrorInfo.FromString(details["ErrorInfo"]).reason == "MALFORMED_TENSOR"
    bad_request = error_details_pb2.BadRequest.FromString(details["BadRequest"])
    assert bad_request.field_violations[0].field == "lengths"
    assert "RetryInfo" not in details


def test_a_stream_is_refused_before_any_of_its_bytes_are_sent(channel):
    messages = queue.Queue()
    messages.put(header(shape=[2**36]))
    with pytest.raises(grpc.RpcError) as caught:
        exchange(channel, iter(messages.get, None))
    messages.put(None)
    assert violation_of(caught.value).reason == "OUT_OF_MEMORY"


def test_an_abandoned_upload_holds_memory_until_it_ends_and_changes_nothing(
    channel, client, monkeypatch
):
    monkeypatch.setattr("lossd._retries._PAUSES", ())
    client.put("t", [1, 2, 3])
    messages = queue.Queue()
    messages.put(put_header("t", 1500 << 20))
    messages.put(chunk(b"partial"))
    upload = channel.stream_stream(SERVICE + "PutTensorStream")(
        iter(messages.get, None), timeout=60
    )
    eventually(lambda: memory_used(client) > 1500 << 20)
    with refused("OVERLOADED", "shape") as caught:
        client.create("u", 1 << 30, dtype="uint8", device=FIRST)
    assert caught.value.retry_after > 0
    upload.cancel()
    messages.put(None)
    eventually(lambda: memory_used(client) == 24)
    assert client.get("t").numpy().tolist() == [1, 2, 3]


def test_an_abandoned_download_lets_go_of_its_tensor(channel, client):
    table = client.create("t", 200 << 20, dtype="uint8")
    request = residents_pb2.ReadTensorRequest(resident={"name": "t"})
    download = channel.unary_stream(SERVICE + "ReadTensor")(request.SerializeToString())
    next(download)
    table.delete()
    download.cancel()
    eventually(lambda: memory_used(client) == 0)


@pytest.mark.parametrize("letter", ["x", "%", "\n", "語"])
def test_an_error_of_any_size_still_fits_the_trailer(client, letter):
    text = letter * 5000
    arguments = {
        f"{i}{text}": lossd.on(text, np.zeros([1] * 16, np.int8), origin=text) for i in range(32)
    }
    with pytest.raises(lossd.Error, match="Fix: ") as caught:
        client.compute_all([lossd.Call("linear", arguments)] * 5)
    error = caught.value
    assert error.reason == "UNKNOWN_DEVICE"
    assert len(error.violations) + error.dropped_violations == 5 * (32 + 32 + 2)
    assert len(str(error).encode()) <= 1200
    assert str(error).endswith("more.)")


def test_limits_on_the_number_of_calls(client):
    with refused("MISSING_ARGUMENT", "calls"):
        client.compute_all([])
    with refused("LIMIT_EXCEEDED", "calls", says="1024"):
        client.compute_all([lossd.Call("linear", {})] * 1025)


def test_damaged_messages_never_harm_the_server_or_a_resident(channel, client):
    table = np.arange(12, dtype=np.float32).reshape(4, 3)
    client.put("table", table)
    request = offsets_request(data=LENGTHS)
    indices = {"dtype": tensor_pb2.D_TYPE_UINT8, "shape": [2, 2], "data": bytes(range(4))}
    arguments = [
        {"name": "input", "tensor": indices},
        {"name": "weight", "resident": {"name": "table"}},
    ]
    request.calls.add(op="embedding_bag", arguments=arguments, wrt=["weight"], device=FIRST)
    create = residents_pb2.CreateTensorRequest(
        naming={"name": "made", "replace": True}, dtype=1, shape=[5, 300], init="normal"
    )
    originals = {"Compute": request, "CreateTensor": create}
    generator, codes = random.Random(0), set()
    for _ in range(3000):
        method = generator.choice(list(originals))
        damaged = bytearray(originals[method].SerializeToString())
        for _ in range(generator.randint(1, 3)):
            damaged[generator.randrange(len(damaged))] = generator.randrange(128)
        codes.add(
            channel.unary_unary(SERVICE + method).future(bytes(damaged), timeout=60).code().name
        )
    assert {"OK", "INVALID_ARGUMENT", "NOT_FOUND"} <= codes
    assert not codes & {"UNAVAILABLE", "DEADLINE_EXCEEDED"}
    np.testing.assert_array_equal(client.get("table").numpy(), table)


@pytest.mark.parametrize("service", ["", "lossd.v1.LossdService"])
def test_health(channel, service):
    response = health_pb2_grpc.HealthStub(channel).Check(
        health_pb2.HealthCheckRequest(service=service)
    )
    assert response.status == health_pb2.HealthCheckResponse.SERVING


def test_reflection_describes_the_service_and_its_errors(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    assert "lossd.v1.LossdService" in database.get_services()
    pool = descriptor_pool.DescriptorPool(database)
    service = pool.FindFileContainingSymbol("lossd.v1.LossdService").services_by_name[
        "LossdService"
    ]
    assert service.methods_by_name["ComputeStream"].input_type.name == "ComputeStreamRequest"
    assert "violations" in pool.FindMessageTypeByName("lossd.v1.ErrorDetail").fields_by_name
