"""A loopback server returns the policy's actions, and rejects invalid requests."""

import contextlib
import http.client
import json
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from gymnasium import spaces
from policy_factories import (
    MULTI_AGENT_SPEC_FIELDS,
    NESTED_ACTION_SPACE,
    NESTED_OBSERVATION_SPACE,
    VECTOR_SPACE,
    make_random_policy,
    make_random_weights,
    write_policy_run,
)

import plywise
from plywise.cli.main import main
from plywise.core.prng import wrap_key

pytest.importorskip("fastapi_offline")
pytest.importorskip("uvicorn")

SMALL_OPTIONS = {"hidden_sizes": (8,)}
JSON_HEADERS = {"Content-Type": "application/json"}
OBSERVATION = {"arm": [0.5, 1, 2], "eye": [[[1, 2, 3]] * 8] * 8, "mode": [-1, [0, 1]]}
VALID_REQUEST = {"observation": OBSERVATION, "action_mask": {"gear": [0, 1, 1], "grid": [True] * 6}}


@pytest.fixture(autouse=True)
def _unset_token(monkeypatch):
    monkeypatch.delenv("PLYWISE_TOKEN", raising=False)


def start_server(run, **options):
    return plywise.serve(run, background=True, port=0, **options)


def open_connection(url):
    return contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=20))


def send_request(url, path, body=None, headers=JSON_HEADERS):
    with open_connection(url) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        return response.status, response.read()


def request_action(server, fields, headers=JSON_HEADERS):
    body = fields if isinstance(fields, bytes) else json.dumps(fields)
    status, response_body = send_request(server.url, "/act", body, headers)
    return status, json.loads(response_body)


@pytest.fixture(scope="module")
def nested_server(tmp_path_factory):
    policy = make_random_policy(
        plywise.PPO(recurrent=True, memory_size=4, **SMALL_OPTIONS),
        NESTED_OBSERVATION_SPACE,
        NESTED_ACTION_SPACE,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PLYWISE_TOKEN", raising=False)
        server = start_server(write_policy_run(policy, tmp_path_factory.mktemp("run"), masked=[0]))
    with server:
        yield policy, server


@pytest.fixture(scope="module")
def vector_policy():
    return make_random_policy(plywise.PPO(**SMALL_OPTIONS), VECTOR_SPACE, VECTOR_SPACE)


def test_recurrent_actions_match_the_policy_if_the_client_passes_the_state(nested_server):
    (policy, server), state, distinct_states = nested_server, None, set()
    policy.reset()
    for _ in range(3):
        status, response_body = request_action(server, VALID_REQUEST | {"state": state})
        expected, state = policy.act(*VALID_REQUEST.values()), response_body["state"]
        assert (status, response_body["version"], response_body["steps"]) == (200, 7, 70)
        assert response_body["action"]["gear"] == expected["gear"] != 5
        assert response_body["action"]["grid"] == expected["grid"].tolist()
        np.testing.assert_allclose(response_body["action"]["push"], expected["push"], atol=0.6e-5)
        distinct_states.add(tuple(state))
    assert len(distinct_states) == 3


def test_sampled_actions_are_independent_and_reproducible_from_the_seed(vector_policy):
    run, request = write_policy_run(vector_policy, "run"), {"observation": [0, 0, 0]}
    with pytest.raises(plywise.UsageError, match="seed has no effect"):
        start_server(run, seed=1)
    with start_server(run, deterministic=False, seed=1) as server, ThreadPoolExecutor(8) as pool:
        actions = list(pool.map(lambda _: request_action(server, request)[1]["action"], range(16)))

    def sample_action(key):
        arguments = (
            vector_policy.agent.init_carry(1),
            np.zeros((1, 3), np.float32),
            np.ones((1, 0), bool),
        )
        return vector_policy.agent.act(
            vector_policy.weights, *arguments, wrap_key(key), explore=True
        ).action[0]

    keys = np.random.default_rng(1).integers(2**32, size=(16, 2)).astype(np.uint32)
    expected = vector_policy.spec.actions.decode_actions(
        np.asarray(jax.jit(jax.vmap(sample_action))(keys))
    )
    assert len(np.unique(actions, axis=0)) > 1
    np.testing.assert_allclose(np.sort(actions, axis=0), np.sort(expected, axis=0), atol=1e-4)


def test_best_policy_is_served_even_if_its_file_is_missing():
    options = {"steps": 64, "eval_episodes": 1, "num_envs": 2, "rollout_steps": 16}
    run = plywise.train("a2c", "CartPole-v1", out="run", **options | SMALL_OPTIONS)
    expected = run.policy.steps
    Path("run/policies/best.safetensors").unlink()
    with jax.enable_x64(), start_server(run, reload_every=0) as server:
        Path("run/policies/latest.safetensors").touch()
        assert not server.reload()
        status, response_body = request_action(server, {"observation": [0, 0, 0, 0]})
    assert (status, response_body["steps"]) == (200, expected)
    assert plywise.export(run).files[Path("policy.stablehlo")]["steps"] == expected


def send_raw_request(server, data):
    """Sends raw bytes, and returns the response up to the end of its JSON body."""
    with socket.create_connection(("127.0.0.1", server.url.rpartition(":")[2]), 20) as client:
        client.sendall(data)
        response = http.client.HTTPResponse(client)
        response.begin()
        return response.status, response.read()


REQUEST_HEAD = b"POST /act HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
CHUNKED_REQUEST_HEAD = REQUEST_HEAD + b"Transfer-Encoding: chunked\r\n\r\n"


@pytest.mark.parametrize(
    ("prefix", "repeated_bytes", "status"),
    [
        (b"GET /", b"a", 431),
        (REQUEST_HEAD + b"X: ", b"a", 431),
        (REQUEST_HEAD, b"X: a\r\n", 431),
        (CHUNKED_REQUEST_HEAD + b"1;", b"a", 431),
        (CHUNKED_REQUEST_HEAD + b"1\r\n{\r\n0\r\n", b"X: a\r\n", 431),
        (CHUNKED_REQUEST_HEAD, b"8\r\n        \r\n", 413),
    ],
)
def test_unterminated_requests_are_rejected_at_the_size_limit(
    nested_server, prefix, repeated_bytes, status
):
    actual, body = send_raw_request(nested_server[1], prefix + repeated_bytes * 200_000)
    assert actual == status and "bytes" in json.loads(body)["detail"]
    assert request_action(nested_server[1], VALID_REQUEST)[0] == 200


def test_header_size_limit_is_exact(nested_server):
    prefix = b"GET /policy HTTP/1.1\r\nHost: localhost\r\nX: "
    for size, status in [(65_536, 200), (65_537, 431)]:
        assert (
            send_raw_request(nested_server[1], prefix.ljust(size - 4, b"a") + b"\r\n\r\n")[0]
            == status
        )


def test_deep_pipeline_is_closed_and_shallow_pipeline_is_served(nested_server):
    request = b"GET /policy HTTP/1.1\r\nHost: localhost\r\n"
    for request_count, expected in [(100, 101), (300, 1)]:
        address = "127.0.0.1", nested_server[1].url.rpartition(":")[2]
        with socket.create_connection(address, 20) as client, client.makefile("rb") as responses:
            client.sendall(
                (request + b"\r\n") * request_count + request + b"Connection: close\r\n\r\n"
            )
            assert responses.read().count(b"HTTP/1.1 200") == expected


def make_request(**overrides):
    return VALID_REQUEST | {"observation": OBSERVATION | overrides}


INVALID_REQUESTS = [
    (b'{"observation": [1', 400, "not valid JSON"),
    (b"\xff\xfe\xfd", 400, "not valid JSON"),
    (b"[" * 50_000, 400, "not valid JSON"),
    ([1, 2], 422, 'an object with an "observation"'),
    (VALID_REQUEST | {"mask": 1}, 422, "unknown key 'mask'"),
    (VALID_REQUEST | {"observation": None}, 422, "resend the previous one"),
    (VALID_REQUEST | {"observation": [1]}, 422, "with the keys arm, eye, mode"),
    (make_request(leg=1), 422, "unknown key 'leg'"),
    (make_request(arm=[1, 2]), 422, "observation['arm'] has shape (2,), but must have shape (3,)"),
    (make_request(arm=[1, 2, [3]]), 422, "ragged"),
    (make_request(arm=[1, 2, "3"]), 422, "only numbers"),
    (make_request(arm=[1, 2, None]), 422, "only numbers"),
    (make_request(arm=[1, 2, float("nan")]), 422, "contains nan"),
    (make_request(arm=[1, 2, 1e39]), 422, "not finite as a float32"),
    (make_request(eye=[[[0.5] * 3] * 8] * 8), 422, "declared uint8"),
    (make_request(mode=[2, [0, 1]]), 422, "outside its space"),
    (make_request(mode=[0]), 422, "a list of 2 elements"),
    ({"observation": OBSERVATION}, 422, "requires action_mask"),
    (VALID_REQUEST | {"action_mask": {"gear": [0, 0, 0], "grid": None}}, 422, "allows no action"),
    (VALID_REQUEST | {"action_mask": {"gear": [1, [1]], "grid": None}}, 422, "true or false"),
    (VALID_REQUEST | {"state": [0.0]}, 422, "state has shape (1,)"),
    (VALID_REQUEST | {"state": [float("inf")] * 15}, 422, "state contains inf"),
]


def test_invalid_requests_get_a_reason_and_do_not_affect_concurrent_requests(nested_server):
    _, server = nested_server
    valid_requests = [make_request(arm=[n / 10, 1, 2]) for n in range(len(INVALID_REQUESTS))]
    sequential_responses = [request_action(server, fields) for fields in valid_requests]
    interleaved_requests = [
        fields
        for pair in zip(valid_requests, INVALID_REQUESTS, strict=True)
        for fields in (pair[0], pair[1][0])
    ]
    with ThreadPoolExecutor(16) as pool:
        responses = list(
            pool.map(lambda fields: request_action(server, fields), interleaved_requests)
        )
    assert responses[::2] == sequential_responses
    for (status, response_body), (_, expected, message) in zip(
        responses[1::2], INVALID_REQUESTS, strict=True
    ):
        assert status == expected and message in response_body["detail"]


def test_queued_requests_share_a_batch_and_an_overflow_fails_only_its_request(monkeypatch):
    algorithm = plywise.PPO(normalise_observations=False, activation="relu", **SMALL_OPTIONS)
    policy = make_random_policy(algorithm, VECTOR_SPACE, spaces.Discrete(3))
    weights = jax.tree.map(lambda x: 10 * x, policy.weights)
    observations = [[0, 0, 0], [3e38] * 3, [1, 2, 3], [-3, 1, 0]]
    with (
        start_server(write_policy_run(policy, "run", weights=weights)) as server,
        ThreadPoolExecutor(4) as pool,
    ):
        batcher, process_batch, batch_started = (
            server._batcher,
            server._batcher.process_batch,
            threading.Event(),
        )

        def process_batch_when_queue_fills(queries):
            batch_started.set()
            deadline = time.monotonic() + 20
            while len(queries) == 1 and batcher._queue.qsize() < 3:
                assert time.monotonic() < deadline
                time.sleep(0.01)
            return process_batch(queries)

        monkeypatch.setattr(batcher, "process_batch", process_batch_when_queue_fills)
        first_future = pool.submit(request_action, server, {"observation": observations[0]})
        assert batch_started.wait(20)
        other_responses = list(
            pool.map(lambda x: request_action(server, {"observation": x}), observations[1:])
        )
        assert [status for status, _ in (first_future.result(), *other_responses)] == [
            200,
            422,
            200,
            200,
        ]
        assert "overflowed" in other_responses[0][1]["detail"]
        assert (server.summary["requests"], server.summary["batches"]) == (4, 2)


def test_oversized_request_is_rejected_before_it_is_fully_sent(nested_server):
    _, server = nested_server
    max_bytes = json.loads(send_request(server.url, "/policy")[1])["max_bytes"]
    chunk = b"%x\r\n%s\r\n" % (max_bytes + 1, b" " * (max_bytes + 1))
    for header, prefix in (
        ({"Content-Length": 10**10}, b""),
        ({"Transfer-Encoding": "chunked"}, chunk),
    ):
        with open_connection(server.url) as connection:
            connection.putrequest("POST", "/act")
            for name, value in (JSON_HEADERS | header).items():
                connection.putheader(name, value)
            connection.endheaders(prefix)
            response = connection.getresponse()
            assert response.status == 413 and f"{max_bytes:,} bytes" in response.read().decode()
    assert request_action(server, json.dumps(VALID_REQUEST).encode().ljust(max_bytes))[0] == 200


def test_cross_site_and_dns_rebinding_requests_are_rejected(nested_server):
    _, server = nested_server
    assert request_action(server, VALID_REQUEST, {"Content-Type": "text/plain"})[0] == 415
    assert (
        request_action(server, VALID_REQUEST, JSON_HEADERS | {"Host": "127.0.0.1.example:80"})[0]
        == 403
    )
    assert send_request(server.url, "/openapi.json", None, {"Host": "rebound.example"})[0] == 403
    valid_headers = {"Content-Type": "application/json; charset=utf-8", "Host": "localhost:80"}
    assert request_action(server, VALID_REQUEST, valid_headers)[0] == 200


def test_openapi_schema_matches_the_spaces_and_docs_page_is_self_contained(nested_server):
    _, server = nested_server
    openapi = json.loads(send_request(server.url, "/openapi.json")[1])
    request_schema, response_schema = (
        openapi["components"]["schemas"][x] for x in ("Request", "Answer")
    )
    assert request_schema["required"] == ["observation", "action_mask"]
    assert (
        request_schema["properties"]["observation"]["properties"]["eye"]["items"]["maxItems"] == 8
    )
    gear = response_schema["properties"]["action"]["properties"]["gear"]
    assert gear == {"type": "integer", "minimum": 5, "maximum": 7}
    content = openapi["paths"]["/act"]["post"]["requestBody"]["content"]
    assert request_action(server, content["application/json"]["example"])[0] == 200
    page = send_request(server.url, "/docs")[1].decode()
    links = re.findall(r'(?:src|href)="(.*?)"', page)
    assert "//" not in "".join(links) and '"validatorUrl": null' in page
    assert [send_request(server.url, link)[0] for link in links] == [200] * 3


def test_multi_agent_actions_are_keyed_by_name_and_require_the_token():
    Path("token").write_text("\ufeff" + "t" * 16 + "\r\n", "utf-8")
    policy = make_random_policy(plywise.MADDPG(**SMALL_OPTIONS), **MULTI_AGENT_SPEC_FIELDS)
    fields = {"observation": {"gunner": {"action_mask": [0, 0, 1]}}}
    with start_server(write_policy_run(policy, "run"), token_file="token") as server:
        for invalid_headers in (
            {},
            {"Authorization": "Bearer " + "t" * 15},
            {"Authorization": "Bearer é"},
        ):
            assert request_action(server, fields, JSON_HEADERS | invalid_headers)[0] == 401
        assert [send_request(server.url, path)[0] for path in ("/policy", "/docs")] == [401, 200]
        headers = JSON_HEADERS | {"Authorization": "Bearer " + "t" * 16, "Host": "policies.example"}
        assert request_action(server, fields, headers)[1]["action"] == {"gunner": 2}
        status, response_body = request_action(server, {"observation": {"pilot": [1]}}, headers)
        assert status == 422 and response_body["detail"].startswith("pilot: observation has shape")


def test_reload_serves_new_versions_without_errors_and_ignores_invalid_files(vector_policy, caplog):
    run, fields = write_policy_run(vector_policy, "run", version=0), {"observation": [1, 0, -1]}
    weights_by_version = [vector_policy.weights, make_random_weights(vector_policy.agent, 1)]
    expected = [
        plywise.Policy(vector_policy.agent, vector_policy.spec, weights).act([1, 0, -1])
        for weights in weights_by_version
    ]
    with start_server(run, reload_every=0.01) as server:

        def poll_until_reload(_):
            responses, deadline = [request_action(server, fields)], time.monotonic() + 20
            while responses[-1][1]["version"] == 0 and time.monotonic() < deadline:
                responses.append(request_action(server, fields))
            return responses

        with ThreadPoolExecutor(4) as pool:
            clients = pool.map(poll_until_reload, range(4))
            while server.summary["requests"] < 20:
                assert request_action(server, fields)[0] == 200
            write_policy_run(vector_policy, run, "best", version=1, weights=weights_by_version[1])
            responses = [response_body for client in clients for response_body in client]
    assert {(status, response_body["version"]) for status, response_body in responses} == {
        (200, 0),
        (200, 1),
    }
    for _, response_body in responses:
        np.testing.assert_allclose(
            response_body["action"], expected[response_body["version"]], atol=4e-5
        )

    policy_path = run / "policies/latest.safetensors"
    incompatible_policy = make_random_policy(
        plywise.PPO(**SMALL_OPTIONS), VECTOR_SPACE, spaces.Box(0, 1, (3,))
    )
    infinite_weights = jax.tree.map(lambda x: np.full_like(x, np.inf), vector_policy.weights)
    faults = [
        (
            lambda: policy_path.write_bytes(policy_path.read_bytes()[:-9]),
            "latest.safetensors is corrupt",
        ),
        (policy_path.unlink, "No such file"),
        (lambda: write_policy_run(incompatible_policy, run), "different options or spaces"),
        (
            lambda: write_policy_run(vector_policy, run, weights=infinite_weights),
            "non-finite weights",
        ),
    ]
    with start_server(run, latest=True, reload_every=0) as server:
        for inject_fault, message in faults:
            inject_fault()
            assert not server.reload() and message in caplog.messages[-1]
            assert request_action(server, fields)[1]["version"] == 0
        write_policy_run(vector_policy, run, version=2)
        assert server.reload() and request_action(server, fields)[1]["version"] == 2


def test_occupied_port_and_public_address_without_a_token_are_rejected(
    vector_policy, capsys, monkeypatch
):
    def get_usage_error(*flags):
        assert main(["serve", "run", *flags]) == 2
        return capsys.readouterr().err

    write_policy_run(vector_policy, "run")
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        assert "it is in use" in get_usage_error("--port", str(occupied_socket.getsockname()[1]))
    monkeypatch.setattr(
        socket, "create_server", lambda *_, **__: pytest.fail("the server tried to listen")
    )
    assert "requires a token" in get_usage_error("--host", "0.0.0.0")
    assert "requires a token" in get_usage_error("--host", "::")
    assert "must be an IP address" in get_usage_error("--host", "")
    assert "could not read the token" in get_usage_error("--token-file", "absent")
    monkeypatch.setenv("PLYWISE_TOKEN", "")
    assert "at least 16" in get_usage_error("--host", "0.0.0.0")


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
def test_command_prints_its_url_and_exits_cleanly_on_a_signal(vector_policy, signal_number):
    command = [
        sys.executable,
        "-m",
        "plywise",
        "serve",
        write_policy_run(vector_policy, "run"),
        "--json",
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--port", "0"], **pipes) as process:
        try:
            urls = (re.search(r"(http://127.0.0.1:\d+)/act", line) for line in process.stderr)
            url = next(filter(None, urls))[1]
            assert send_request(url, "/act", '{"observation": [0, 0, 0]}')[0] == 200
        finally:
            process.send_signal(signal_number)
        assert json.loads(process.stdout.read())["requests"] == 1
    assert process.returncode == 0
