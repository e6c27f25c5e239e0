"""Choosing a device, with the driver's answers mocked."""

import threading

import torch

import lmkit
from lmkit.runtime.devices import DeviceOptions, Placement, place
from lmkit.runtime.distributed import Workers
from lmkit.training.saver import CheckpointSaver
from tests.support import write_lines


def test_a_driver_that_is_too_old_is_named(classifier, cli, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    command = "predict --input", write_lines("in", ["The cat."]), "--model", classifier
    for device in ("", "--device cuda"):
        assert "NVIDIA driver" in cli.fails(*command, device)
    assert len(cli(*command, "--device cpu").lines) == 1


def test_a_macs_gpu_is_used_only_if_it_is_asked_for(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert [place(DeviceOptions(name)).device.type for name in (None, "mps")] == ["cpu", "mps"]


def test_the_savers_thread_selects_its_workers_card(pretrained, monkeypatch):
    chosen, card = [], torch.device("cuda", 3)
    monkeypatch.setattr(
        torch.cuda, "set_device", lambda x: chosen.append((threading.get_ident(), x))
    )
    bundle = lmkit.load(pretrained("gpt")).bundle
    saver = CheckpointSaver(None, bundle, None, Workers(Placement(card, "bf16")), False)
    with saver.finishing():
        saver._start(lambda: chosen.append((threading.get_ident(), "written")))
    assert chosen == [(chosen[1][0], card), (chosen[1][0], "written")]
    assert chosen[0][0] != threading.get_ident()
