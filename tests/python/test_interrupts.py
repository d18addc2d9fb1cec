"""Ctrl-C, and forks."""

import contextlib
import copy
import linecache
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import lossd
from harness import Server, python_environment
from twins import assert_near

pytestmark = pytest.mark.once

PACKAGE = str(Path(lossd.__file__).parent)


@contextlib.contextmanager
def interrupted_at(count):
    """Raises KeyboardInterrupt before that line of lossd.torch and its group, counting from 0."""
    lines = []

    def trace(frame, event, _):
        file = frame.f_code.co_filename
        if not file.startswith((f"{PACKAGE}/torch", f"{PACKAGE}/_group")):
            return None
        # Python takes no signal between the end of a `with` block and its __exit__.
        if event == "line" and not _is_with_line(file, frame.f_lineno):
            lines.append((file, frame.f_lineno))
            if len(lines) == count + 1:
                raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield lines
    finally:
        sys.settrace(None)


def _is_with_line(file, number):
    return linecache.getline(file, number).lstrip().startswith("with ")


def test_after_an_interrupt_at_any_line_of_a_step_the_loop_goes_on_as_pytorchs(lt):
    table = lt.nn.Embedding(5, 2)
    optimizer = lt.optim.AdamW(table.parameters(), lr=0.1)

    def iterate(table, optimizer):
        optimizer.zero_grad()
        for row in (1, 2):
            table(torch.tensor([row])).square().sum().backward()
            torch.nn.utils.clip_grad_norm_(table.parameters(), 0.1)
        optimizer.step()

    for _ in range(2):
        with interrupted_at(-1) as lines:
            iterate(table, optimizer)
    last_times = {line: count for count, line in enumerate(lines)}
    assert len(last_times) > 300
    plain = torch.nn.Embedding(5, 2)
    theirs = torch.optim.AdamW(plain.parameters(), lr=0.1)
    for count in last_times.values():
        plain.load_state_dict(table.state_dict())
        theirs.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        before = optimizer.steps
        with interrupted_at(count):
            iterate(table, optimizer)
        iterate(table, optimizer)
        assert optimizer.steps - before in (1, 2)
        for _ in range(optimizer.steps - before):
            iterate(plain, theirs)
        assert_near(table.state_dict(), plain.state_dict())
        assert optimizer.state[table.weight]["step"] == optimizer.steps


@pytest.mark.parametrize("goes_on_with", ["step", "another batch"])
def test_a_step_whose_answer_was_cut_off_is_finished_by_the_next_call_and_not_repeated(
    client, lt, monkeypatch, goes_on_with
):
    model = torch.nn.Sequential(lt.nn.Embedding(3, 1), torch.nn.Linear(1, 1))
    optimizer, unary = lt.optim.SGD(model.parameters(), lr=1), client._transport.unary
    model(torch.tensor([0])).backward()
    expected = [(p - p.grad).detach() for p in model[1].parameters()]
    expected.insert(0, model[0].weight.pull() - torch.tensor([[1], [0], [0]]) * model[1].weight)

    def cut_off(method, *words, **keywords):
        response = unary(method, *words, **keywords)
        if method == "Step":
            raise KeyboardInterrupt
        return response

    with monkeypatch.context() as patch:
        patch.setattr(client._transport, "unary", cut_off)
        with pytest.raises(KeyboardInterrupt):
            optimizer.step()
    if goes_on_with == "another batch":
        optimizer.zero_grad()
        model[0](torch.tensor([2])).backward()
        torch.nn.utils.clip_grad_value_(model.parameters(), 0.5)  # It brings the gradient here.
        expected[0][2] -= 0.5
        expected[1:] = [p.detach().clone() for p in model[1].parameters()]
    optimizer.step()
    assert_near([p.detach() for p in model.parameters()], expected)
    assert optimizer.steps == (1 if goes_on_with == "step" else 2)


WAITING = {
    "in a block": "with client: wait()",
    "outside one": "wait()",
    "while closing": "submit(); ready(); client.close()",
    "at the end": "submit(); ready()",
}


@pytest.mark.parametrize("how", WAITING.values(), ids=WAITING)
def test_ctrl_c_ends_a_program_whose_futures_are_stuck(how):
    script = f"""
        import signal, sys, lossd, numpy
        signal.signal(signal.SIGINT, signal.default_int_handler)
        client = lossd.connect(sys.argv[1])
        table = client.put(None, [[1.0]])
        print(flush=True); input()
        arguments = {{"input": numpy.arange(1), "weight": table}}
        submit = lambda: [client.compute_async("embedding", arguments) for _ in range(40)]
        ready = lambda: print(flush=True)
        wait = lambda: [submit(), ready()][0][0].result()
        {how}
    """
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with Server() as server:
        command = [sys.executable, "-c", textwrap.dedent(script), server.address]
        with subprocess.Popen(command, env=python_environment(), text=True, **pipes) as child:
            try:
                child.stdout.readline()
                server.process.send_signal(signal.SIGSTOP)
                print(file=child.stdin, flush=True)
                child.stdout.readline()
                with pytest.raises(subprocess.TimeoutExpired):
                    child.wait(0.5)
                child.send_signal(signal.SIGINT)
                child.wait(30)
                assert "KeyboardInterrupt" in child.stderr.read()
            finally:
                server.process.send_signal(signal.SIGCONT)
                child.kill()


def test_forks_print_nothing_and_can_connect_once_the_client_has_closed(server):
    script = """
        import os, sys, lossd
        def in_a_fork(work):
            if (child := os.fork()) == 0:
                work()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
        with lossd.connect(sys.argv[1]) as client:
            client.put(None, [1.0])
            for _ in range(10):
                client.describe()
                in_a_fork(lambda: None)
        in_a_fork(lambda: lossd.connect(sys.argv[1], timeout=30).describe())
    """
    environment = python_environment()
    environment.pop("GRPC_VERBOSITY", None)
    command = [sys.executable, "-c", textwrap.dedent(script), server.address]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
