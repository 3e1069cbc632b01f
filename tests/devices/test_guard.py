"""The guard waits for no device, and so notices late."""

import contextlib

import torch

import milepost
from tests.devices.test_transfers import HeldBack, fall_behind
from tests.support.compare import leaves


def train(root, name, device, after_step, glitch=None):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1, device=device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    executed = []
    state = {"model": model, "optimizer": optimizer}
    with milepost.start(name, state=state, root=root, save_every=10, guard=milepost.Guard("loss")) as run:
        for step in run.steps(30):
            loss = model(torch.randn(8, 4, device=device)).square().mean()
            if step == glitch and step not in executed:
                loss = loss * torch.nan
            executed.append(step)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            after_step(run, loss.detach())
    return executed, leaves(model.to("cpu").state_dict())


def test_watching_a_value_does_not_wait_for_the_device(tmp_path, device, torch_settings):
    def log(run, loss):
        is_first_try = len(run._attempt.files.record.incidents) == 0
        if run.step == 15:
            fall_behind(device)
        if device.type == "cuda" and is_first_try:
            torch.cuda.set_sync_debug_mode("error")
        run.log({"loss": loss})
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")

    executed, bits = train(tmp_path, "a", device, log, glitch=15)
    assert bits == train(tmp_path, "clean", device, log)[1]
    [incident] = milepost.open(tmp_path)["a"].incidents
    assert (incident.step, incident.kind, incident.device.partition(",")[0]) == (15, "transient", str(device))
    assert (executed[15] == 16) == (device.type == "cuda")  # There, the next step began before the value had come.


def test_a_value_that_is_on_its_way_as_a_run_is_saved_and_killed_is_judged_by_the_resume(tmp_path, device):
    copies = []

    def hold_back(run, loss):
        with HeldBack() if 19 <= run.step <= 21 else contextlib.nullcontext() as held:
            run._attempt.loop.watch(loss + 1e9 * (run.step == 19))
        if held is not None:
            copies.append(held.copy)
        if run.step == 21:
            run.wait()
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        train(tmp_path, "a", device, hold_back)
    for host, source in copies:
        host.copy_(source)
    assert milepost.open(tmp_path)["a"].checkpoints[-1].step == 20
    executed, _ = train(tmp_path, "a", device, lambda run, loss: run.log({"loss": loss}))
    assert executed == list(range(11, 31))
    assert [(one.step, one.kind) for one in milepost.open(tmp_path)["a"].incidents] == [(19, "transient")]
