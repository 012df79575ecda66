"""A saved step goes on bit for bit as the live one does, in Python and in C, or says why not."""

import collections
import contextlib
import copy
import dataclasses
import gc
import json
import math
import os
import random
import shutil
import subprocess
import sys
import threading
import time
import types
import weakref
from pathlib import Path

import numpy
import pytest
import safetensors.torch
import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.testing import assert_close

import torchweft as weft
from torchweft.saving import folder as folders
from torchweft.saving import library

ROOT = Path(__file__).parents[2]


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def update(job, loss):
    job.optimizer.zero_grad()
    loss.backward()
    job.optimizer.step()
    return loss.detach()


def plain(job, x):
    return update(job, (job.net(x) ** 2).sum())


def batch():
    return (torch.randn(5, 3),)


def make(body=plain, net=None, optimizer=optim.SGD, options=(), **state):
    job = types.SimpleNamespace(net=net or nn.PReLU(), **state)
    job.optimizer = optimizer(job.net.parameters(), 0.01)
    job.step = weft.compile_step(
        types.MethodType(body, job), job.net, job.optimizer, **dict(options)
    )
    return job


def trained(*parts, calls=2, **more):
    job = make(*parts, **more)
    for _ in range(calls):
        job.step(*batch())
    return job


def goes_on_alike(job, folder, batch=batch, calls=4):
    batches = [batch() for _ in range(calls)]
    job.step.save(folder)
    loaded = weft.load_step(folder)
    assert_same([loaded(*args) for args in batches], [job.step(*args) for args in batches])
    assert_same(loaded.state_dict(), job.net.state_dict())
    return loaded


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(7, 4), nn.BatchNorm1d(4)
        self.head = nn.Linear(4, 7, bias=False)
        self.head.weight = self.table.weight
        self.register_buffer('odd "name"\n*/ é\\', torch.arange(6.0).view(2, 3).t())

    def forward(self, tokens):
        return self.head(F.dropout(self.norm(self.table(tokens)), 0.25, self.training))


def classify(job, tokens, labels):
    return update(job, F.cross_entropy(job.net(tokens), labels))


def tokens(rows=6):
    return torch.randint(7, (rows,)), torch.randint(7, (rows,))


@pytest.fixture
def classifier(tmp_path):
    job = make(classify, Classifier(), optim.AdamW)
    job.step(*tokens())
    job.folder = tmp_path / "a folder's $(name)"
    job.step.save(job.folder)
    return job


def test_it_goes_on_alike_through_new_hyperparameters_and_a_second_save(classifier):
    batches = [tokens() for _ in range(6)]
    loaded = goes_on_alike(classifier, classifier.folder, tokens)
    for step in (loaded, classifier.optimizer):
        step.param_groups[0].update(lr=0.3, betas=(0.5, 0.7), weight_decay=0.2)
    assert loaded.param_groups[0]["betas"] == (0.5, 0.7)
    loaded.save(classifier.folder)
    again = weft.load_step(classifier.folder)
    assert_same([again(*x) for x in batches], [classifier.step(*x) for x in batches])
    moments = classifier.optimizer.state[classifier.net.table.weight]
    assert_same(again.named_state()["state.table.weight.exp_avg"], moments["exp_avg"])
    Classifier().load_state_dict(again.state_dict())


def test_the_manifest_describes_what_goes_in_and_out(classifier):
    manifest = json.loads((classifier.folder / "manifest.json").read_text())
    described = {(d["kind"], d.get("name", d.get("path"))) for d in manifest["descriptors"]}
    assert manifest["format"] == 1
    assert {("Parameter", "table.weight"), ("Buffer", "norm.running_var")} < described
    assert {("Input", "args[1]"), ("Output", "")} < described
    assert ("Parameter", "head.weight") not in described


@pytest.mark.long
def test_another_process_needs_no_model_and_no_compiler_and_may_have_other_threads(tmp_path):
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        job, x = make(net=nn.PReLU(3)), torch.randn(40_000, 3) / 200
        job.step(x)
        job.step.save(tmp_path / "step")
        expected = [job.step(x).item() for _ in range(3)]
    finally:
        torch.set_num_threads(threads)
    safetensors.torch.save_file({"x": x}, tmp_path / "x")
    script = (
        "import safetensors.torch, torch, torchweft\n"
        "for threads in (1, 2):\n"
        "    torch.set_num_threads(threads)\n"
        "    step, x = torchweft.load_step('step'), safetensors.torch.load_file('x')['x']\n"
        "    print([step(x).item() for _ in range(3)])"
    )
    environment = os.environ | {"CC": "absent", "TORCHWEFT_CACHE_DIR": str(tmp_path / "cache")}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    assert printed.decode().splitlines() == [str(expected)] * 2


@pytest.mark.long
def test_the_c_example_prints_the_losses_of_python(tmp_path):
    example = shutil.copytree(
        ROOT / "examples/train_in_c", tmp_path / "c", ignore=shutil.ignore_patterns("build")
    )
    subprocess.run(["make", "-j2", "compare", f"PYTHON={sys.executable}"], cwd=example, check=True)
    losses = [float(line.split()[-1]) for line in (example / "build/c.txt").open()]
    assert len(losses) == 192 and sum(losses[-16:]) < sum(losses[:16]) / 5
    program = (example / "build/train").read_bytes()
    assert b"libpython" not in program and b"libtorch" not in program


C_USER = r"""
#include <stdio.h>
#include "weft_step.h"
int main(void) {
    int64_t tokens[] = {0, 1, 2, 3, 4, 5}, bad[] = {0, 1, 99, 3, 4, 5};
    float loss;
    if (weft_step_open("Makefile")) return 1;
    puts(weft_step_error());
    WeftStep *step = weft_step_open("state.safetensors");
    for (int n = 0; n < 700; n++) {
        if (!step || weft_step_call(step, tokens, tokens, &loss)) return 2;
        if (n != 1) continue;
        if (weft_step_save(step, "later")) return 3;
        weft_step_close(step);
        step = weft_step_open("later");
    }
    if (weft_step_state(step, "head.weight") != weft_step_state(step, "table.weight")) return 4;
    if (weft_step_save(step, "later") || !weft_step_call(step, bad, tokens, &loss)) return 5;
    puts(weft_step_error());
}
"""


def test_a_c_program_saves_resumes_and_hears_of_errors(classifier):
    folder = classifier.folder
    (folder / "user.c").write_text(C_USER)
    script = "make -sj2 && cc user.c build/libweft_step.a -lm -o user && ./user"
    printed = subprocess.check_output(script, shell=True, cwd=folder, text=True).splitlines()
    assert printed[0] == "Makefile is not a safetensors file"
    assert "99 is not one of 7 rows" in printed[1]
    for _ in range(700):  # The generator runs out of words twice.
        classifier.step(torch.arange(6), torch.arange(6))
    state, expected = safetensors.torch.load_file(folder / "later"), classifier.net.state_dict()
    del expected["head.weight"]
    assert_same({name: state[name] for name in expected}, expected)


def test_a_step_of_format_1_still_trains():
    loaded = weft.load_step(ROOT / "tests/saved_steps/format_1")
    expected = json.loads((ROOT / "tests/saved_steps/format_1.json").read_text())
    loaded.param_groups[0]["lr"] = expected["lr"]
    x = torch.tensor(expected["x"])
    results = [loaded(x, scale=0.5 + n) for n in range(len(expected["losses"]))]
    assert_close([result["loss"] for result in results], expected["losses"], rtol=1e-5, atol=0)
    assert results[-1]["calls"] == expected["calls"]
    assert_close(loaded.state_dict()["weight"], torch.tensor(expected["weight"]))


def test_another_processor_rebuilds_the_library_or_says_why_it_cannot(tmp_path, monkeypatch):
    job, (x,) = trained(), batch()
    job.step.save(tmp_path)
    monkeypatch.setattr(library, "_machine", lambda: "another processor")
    with monkeypatch.context() as patch:
        patch.setenv("CC", "absent")
        with pytest.raises(weft.SavedStepError, match=r"this processor.*needs a C compiler"):
            weft.load_step(tmp_path)
    weft.load_step(tmp_path).save(tmp_path)
    monkeypatch.setenv("CC", "absent")
    assert_same(weft.load_step(tmp_path)(x), job.step(x))


@pytest.mark.long
@pytest.mark.parametrize(("saved", "here"), [(512, 256), (256, 128), (128, 256)])
def test_a_rebuilt_library_has_no_wider_vectors_than_its_processor(
    saved, here, tmp_path, monkeypatch
):
    monkeypatch.setenv("TORCHWEFT_VECTOR_BITS", str(saved))
    layers = nn.Conv1d(5, 6, 2), nn.Linear(2, 12), nn.TransformerEncoderLayer(12, 2, 43, 0.0)
    job = make(lambda job, x: update(job, job.net(x).sin().mean()), nn.Sequential(*layers))
    batches = torch.randn(5, 21, 5, 3)
    for x in batches[:3]:
        job.step(x)
    job.step.save(tmp_path)

    widths, build = [], library.build_library
    monkeypatch.setenv("TORCHWEFT_VECTOR_BITS", str(here))
    monkeypatch.setattr(library, "_machine", lambda: "another processor")
    monkeypatch.setattr(
        library, "build_library", lambda *x: widths.append(x[-1].vector_bits) or build(*x)
    )
    loaded = weft.load_step(tmp_path)
    assert widths == [min(saved, here)]
    assert_close([*map(loaded, batches[3:])], [*map(job.step, batches[3:])])
    assert_close(dict(loaded.state_dict()), dict(job.net.state_dict()))


@pytest.mark.parametrize("kind", [optim.NAdam, optim.ASGD], ids=lambda kind: kind.__name__)
def test_optimizers_that_compute_on_the_host(kind, tmp_path):
    goes_on_alike(trained(optimizer=kind), tmp_path, calls=30)


def test_a_branch_that_was_not_saved_raises_and_changes_nothing(tmp_path):
    loaded = goes_on_alike(trained(optimizer=optim.RAdam), tmp_path, calls=3)
    before = {name: x.clone() for name, x in loaded.named_state().items()}
    with pytest.raises(weft.SavedStepError, match=r"`step`.* left the range"):
        loaded(*batch())
    assert_same(loaded.named_state(), before)

    loaded = goes_on_alike(trained(), tmp_path)
    (group,) = loaded.param_groups
    group["momentum"] = 0.9
    with pytest.raises(weft.SavedStepError, match=r"momentum.* left the range"):
        loaded(*batch())
    with pytest.raises(ValueError, match="maximize was compiled into the step as False"):
        group["maximize"] = True
    with pytest.raises(KeyError, match="no hyperparameter 'rate'"):
        group["rate"] = 0.1
    with pytest.raises(TypeError, match="lr must be a float, not a str"):
        group["lr"] = "0.1"


def test_a_schedule_a_counter_and_carried_tensors_go_on(tmp_path):
    def body(job, x):
        job.calls += 1
        hidden, older = job.memory
        y = job.net(x + hidden - older) * math.sqrt(job.calls // 2 + job.calls % 3)
        job.memory = y.detach().tanh(), hidden
        job.net.last = y.detach().amax()
        loss = update(job, y.sum()).item()
        job.schedule.step()
        return {"loss": loss, "more": (math.exp(loss / 99), loss > 0, job.calls), "old": older}

    net = nn.PReLU()
    net.register_buffer("last", torch.zeros(()))
    job = make(body, net, calls=0, memory=(torch.zeros(5, 3), torch.ones(5, 3)))
    job.schedule = optim.lr_scheduler.CosineAnnealingLR(job.optimizer, 50)
    for _ in range(3):
        job.step(*batch())
    with pytest.warns(UserWarning, match="branches on `.*last_epoch`"):
        loaded = goes_on_alike(job, tmp_path, calls=9)
    assert loaded.param_groups[0]["lr"] == job.optimizer.param_groups[0]["lr"] < 0.0095


@pytest.mark.filterwarnings("error:The step branches")
def test_a_branch_that_no_later_call_takes_is_not_warned_of(tmp_path):
    def body(job, x):
        loss = plain(job, x)
        job.schedule.step()
        return loss

    job = make(body)
    job.schedule = optim.lr_scheduler.ExponentialLR(job.optimizer, 0.9)
    for _ in range(3):
        job.step(*batch())
    goes_on_alike(job, tmp_path)


def test_numbers_that_are_read_from_tensors_or_made_into_them_go_on(tmp_path):
    def body(job, x):
        job.calls += 1
        total = torch.tensor(0.5)
        total += (job.net(x) * torch.tensor(job.calls / 3).cos()).sum()
        loss = update(job, total + job.net(F.dropout(torch.randn(3), 0.5 / job.calls)).sum())
        value = float(loss)
        return {"loss": value, "signs": int(job.signs)}

    job = make(body, calls=0, signs=torch.tensor(3))
    job.step(*batch())
    goes_on_alike(job, tmp_path, calls=9)


def test_saving_trains_nothing_and_leaves_no_stand_in(tmp_path):
    def body(job, x):
        job.calls += 1
        setattr(job, "".join(["sc", "ale"]), job.calls * 0.5)
        return plain(job, F.dropout(x) * job.calls)

    job = make(body, nn.BatchNorm1d(3), optim.Adam, calls=0)
    job.step(*batch())

    def state():
        tensors = job.net.state_dict(), job.optimizer.state_dict()["state"], job.net.weight.grad
        return copy.deepcopy((*tensors, torch.get_rng_state()))

    before = state()
    job.step.save(tmp_path)
    assert_same(state(), before)
    assert repr((job.calls, vars(job)["sc" + "ale".lower()])) == "(1, 0.5)"


def test_arithmetic_in_c_is_pythons(tmp_path):
    def body(x, n):
        integers = n // 7, n % 7, -n // 3, abs(n), n**3, math.floor(x), math.ceil(x), round(x)
        floats = x**2, (x * x) ** 0.3, x / 3, n / 7, x % 0.7, torch.sym_max(x, 0.5), x - n * 0.1
        calls = math.cos(x), math.log(x * x, 3), int(x), float(n), max(x, 50.0), min(n, 3)
        return *integers, *floats, x * 0.1 * 3 + 0.7 - 0.2, 2.0**x, x < n, *calls

    step = weft.compile_step(body)
    for n in (3, 4, 5):
        step(n + 0.25, n)
    step.save(tmp_path)
    loaded, numbers = weft.load_step(tmp_path), (torch.rand(200).double() * 99).tolist()
    for x, n in zip([2.5, 3.5, *numbers], range(-101, 101), strict=True):
        assert repr(loaded(x, n)) == repr(step(x, n))
    with pytest.raises(weft.SavedStepError, match="a power with no finite real value"):
        loaded(2000.0, 3)


@dataclasses.dataclass
class Report:
    loss: torch.Tensor
    pair: tuple


Pair = collections.namedtuple("Pair", "first second")


def test_arguments_and_results_keep_their_structure(tmp_path):
    def body(job, data, mode, *, weight):
        y = job.net(data["x"]) * weight
        data["count"].add_(1)
        return Report(update(job, y.sum()), Pair(y.detach().t(), [y.detach()[1], None, mode]))

    def data():
        return {"x": torch.randn(5, 6)[:, ::2], "count": torch.zeros(3, 2).t()}

    job = make(body)
    for weight in (1.0, 2.0, 3.0):
        job.step(data(), "sum", weight=weight)
    job.step.save(tmp_path)
    loaded, ours = weft.load_step(tmp_path), data()
    theirs = {"count": torch.zeros(2, 3), "x": ours["x"].contiguous()}
    expected, found = job.step(ours, "sum", weight=0.1), loaded(theirs, "sum", weight=0.1)
    assert found.pair.second[1:] == [None, "sum"]
    assert_same(
        (found.loss, found.pair.first, found.pair.second[0], theirs),
        (expected.loss, expected.pair.first, expected.pair.second[0], ours),
    )
    with pytest.raises(ValueError, match=r"args\[1\] was compiled into the step as 'sum'"):
        loaded(theirs, "mean", weight=1.0)
    with pytest.raises(TypeError, match=r"keys \['weight'\] in kwargs"):
        loaded(theirs, "sum")


@pytest.mark.long
def test_it_is_saved_as_it_was_last_called_or_for_the_arguments_given(classifier):
    classifier.step(*tokens())
    classifier.step(*tokens(3))
    batches = tokens(3), tokens(9)
    for example, args in zip([(), tokens(9)], batches, strict=True):
        with torch.inference_mode():
            classifier.net.eval()
            classifier.step.save(classifier.folder, *example)
            assert not classifier.net.training
        classifier.net.train()
        assert_same(weft.load_step(classifier.folder)(*args), classifier.step(*args))


def test_a_distribution_is_saved_without_its_check(tmp_path):
    def body(job, x):
        return update(job, torch.distributions.Normal(job.net(x), 2.0).log_prob(x).sum())

    job, (x,) = trained(body), batch()
    job.step.save(tmp_path)
    assert_close(weft.load_step(tmp_path)(x), job.step(x))


def test_an_argument_that_holds_itself_is_not_remembered(tmp_path):
    step, ring = weft.compile_step(lambda x, ring: x + 1), []
    ring.append(ring)
    step(torch.ones(2), ring)
    with pytest.raises(weft.SavedStepError, match="too large to remember"):
        step.save(tmp_path)


def test_a_step_keeps_no_batch_alive():
    job = make()
    for _ in range(3):
        (x,) = batch()
        job.step(x)
        seen = weakref.ref(x)
        del x
        gc.collect()
        assert seen() is None


def test_fallbacks_run_in_pytorch_with_the_steps_own_generator(tmp_path):
    def body(job, x):
        y = torch.fft.rfft(job.net(x + torch.poisson(x.abs()))).abs().sort(descending=True)[0]
        return update(job, (y[:, 1:] * x.max()).sum())

    job = trained(body)
    report = weft.explain(job.step)
    assert report.fallbacks and len(report.library_calls) > 2
    goes_on_alike(job, tmp_path)
    assert not (tmp_path / "weft_step.h").exists()


def test_our_kernels_take_the_place_of_library_calls(tmp_path, monkeypatch, describe_processor):
    describe_processor("amx_bf16")
    monkeypatch.setattr("torchweft.targets.cpu.machine._LEAST_FOR_LIBRARY", 1)
    job, (x,) = trained(net=nn.Linear(3, 4), options={"precision": "bf16"}), batch()
    job.step.save(tmp_path)
    assert weft.explain(job.step).library_calls and (tmp_path / "weft_step.h").exists()
    assert_close(weft.load_step(tmp_path)(x), job.step(x))


def test_an_operator_that_is_not_registered_is_named(tmp_path):
    with torch.library._scoped_library("saving_test", "DEF") as ops:
        ops.define("twice(Tensor(a!) x) -> ()")
        ops.impl("twice", lambda x: x.mul_(2) is None or None, "CPU")
        ops.impl("twice", lambda x: None, "Meta")

        def body(job, x):
            torch.ops.saving_test.twice(y := x + 1)
            return plain(job, y)

        goes_on_alike(trained(body), tmp_path)
    with pytest.raises(weft.SavedStepError, match=r"saving_test.twice.default, which is not reg"):
        weft.load_step(tmp_path)


def test_wrong_arguments_are_named_and_cost_nothing(classifier):
    loaded, (x, y) = weft.load_step(classifier.folder), (torch.arange(6), torch.arange(6))
    for args, error, message in [
        ((x,), TypeError, "expects 2 items in args, not 1"),
        ((x, y[:4]), ValueError, r"args\[1\] must have the shape \[6\], not \[4\]"),
        ((x.int(), y), TypeError, r"args\[0\] must have the type torch.int64, not torch.int32"),
        ((x.tolist(), y), TypeError, "must be a tensor, not a list"),
        ((x.to("meta"), y), TypeError, "on the CPU"),
    ]:
        with pytest.raises(error, match=message):
            loaded(*args)
    assert_same(loaded(x, y), classifier.step(x, y))
    with pytest.raises(IndexError, match="Target 7 is out of bounds"):
        loaded(x, y + 2)
    assert_same(loaded.state_dict()["table.weight"], classifier.net.table.weight)


def test_damage_to_any_file_is_named(classifier):
    folder, args = classifier.folder, tokens()
    classifier.step.save(folder)
    earlier = weft.load_step(folder)
    for file in [path for path in folder.rglob("*") if path.is_file()]:
        whole = file.read_bytes()
        altered = whole.replace(b'"draws": true', b'"draws": false')
        altered = whole[:-1] + bytes([whole[-1] ^ 1]) if altered == whole else altered
        for content, cause in [(whole[:-9], "truncated"), (altered, "altered"), (None, "missing")]:
            file.write_bytes(content) if content else file.unlink()
            with pytest.raises(weft.SavedStepError, match=f"{file.name} (is|was) {cause}"):
                weft.load_step(folder)
        file.write_bytes(whole)
    manifest = folder / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(weft.SavedStepError, match="format 2, which is newer"):
        weft.load_step(folder)
    manifest.write_text('{"kind": "torchweft step", "files": 3}')
    with pytest.raises(weft.SavedStepError, match="was altered"):
        weft.load_step(folder)
    with pytest.raises(weft.SavedStepError, match="lists no files"):
        earlier.save(folder)
    with pytest.raises(weft.SavedStepError, match="it is a file"):
        weft.load_step(manifest)
    assert_same(earlier(*args), classifier.step(*args))


@pytest.mark.parametrize("can_exchange", [True, False])
def test_saving_is_atomic_and_loses_nothing_of_the_users(can_exchange, tmp_path, monkeypatch):
    def listing():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def disk_full(*_):
        raise OSError("No space left on device")

    if not can_exchange:
        monkeypatch.setattr(folders, "_exchange", lambda a, b: False)
    job, folder = trained(), tmp_path / "runs" / "step"
    job.step.save(folder)
    (folder / "notes.txt").write_text("mine")
    job.step(*batch())
    before = listing()
    with monkeypatch.context() as patch:
        patch.setattr(safetensors.torch, "save_file", disk_full)
        with pytest.raises(weft.SavedStepError, match="No space left"):
            job.step.save(folder)
    with pytest.raises(weft.SavedStepError, match="it is not empty"):
        job.step.save(folder.parent)
    with pytest.raises(weft.SavedStepError, match="Not a directory"):
        job.step.save(folder / "notes.txt")
    assert listing() == before
    goes_on_alike(job, folder)
    assert listing().keys() == before.keys() and (folder / "notes.txt").read_text() == "mine"


def toggles(job, x):
    job.flag = not job.flag
    return plain(job, x)


def grows(job, x):
    job.seen = torch.cat([job.seen, x[0]])
    return plain(job, x)


def lengthens(job, x):
    job.at += 1
    return plain(job, x + torch.ones(job.at, 1, 1))


def entangles(job, x):
    job.seen.add_(job.other)
    job.seen = job.seen * 2
    job.other = job.seen[:]
    return plain(job, x)


def counting(change):
    def body(job, x):
        job.at += 1
        return plain(job, change(job, x))

    return body


def compares_a_float(job, x):
    loss = float(plain(job, x))
    if -2 < loss < -1:
        job.flag = False
    return loss


def catches(job, x):
    with contextlib.suppress(Exception):
        x = x if x.sum() > 0 else -x
    return plain(job, x)


def reseeds(job, x):
    torch.manual_seed(job.at)
    return plain(job, F.dropout(x))


def draws_from_its_own_generator(job, x):
    return plain(job, x + torch.randn(3, generator=torch.Generator().manual_seed(1)))


def starts_a_thread(job, x):
    (thread := threading.Thread(target=job.other.add_, args=(1,))).start()
    thread.join()


HERE = r"test_saving.py:\d+.*"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (toggles, r"would leave `self.flag` unlike it is now"),
        (grows, r"would leave `self.seen` unlike it is now"),
        (lengthens, r"follows `self.at`, which the step changes"),
        (entangles, r"writes to `self.seen`, which may share its memory"),
        (lambda job, x: plain(job, x[x > 0]), "shape of a tensor depends on the values"),
        (lambda job, x: (plain(job, x), job.far + 1), HERE + "`self.far` is on meta"),
        (counting(lambda job, x: x * math.erf(job.at)), HERE + "`self.at` becomes a plain number"),
        (counting(lambda job, x: x * len(torch.ones(job.at))), HERE + "one value of `self.at`"),
        (counting(lambda job, x: x * len(f"{job.at}")), HERE + "differs between two runs"),
        (counting(lambda job, x: x.cumsum(job.at % 2)), HERE + "one value of `self.at`"),
        (lambda job, x: math.erf(plain(job, x).item()), HERE + "value becomes a plain number"),
        (lambda job, x: plain(job, x) if x.sum() > 0 else None, HERE + "needs the value"),
        (lambda job, x: plain(job, x).item() > 0 or None, HERE + "needs the value"),
        (lambda job, x: plain(job, x * math.cos(x.max())), HERE + "takes `math.cos` of a tensor"),
        (lambda job, x: plain(job, x * job.other.numpy().sum()), HERE + "a tensor's memory"),
        (draws_from_its_own_generator, HERE + "has one generator"),
        (starts_a_thread, HERE + "starts a thread"),
        (compares_a_float, HERE + "needs the value"),
        (catches, HERE + "needs the value"),
        (lambda job, x: plain(job, x * random.random()), HERE + "Python's random numbers"),
        (lambda job, x: plain(job, x * (time.time() > 0)), HERE + "the clock"),
        (lambda job, x: plain(job, x * numpy.random.rand()), "NumPy's generator"),
        (reseeds, HERE + "generator has been seeded"),
    ],
)
def test_what_a_saved_step_could_not_repeat_is_refused(body, cause, tmp_path):
    job = trained(
        body,
        calls=1,
        other=torch.ones(2),
        flag=True,
        seen=torch.ones(2),
        at=2,
        far=torch.ones(2, device="meta"),
    )
    job.other = torch.ones(2)
    before, weight = dict(vars(job)), job.net.weight.clone()
    with pytest.raises(weft.SavedStepError, match=cause):
        job.step.save(tmp_path / "step")
    assert not list(tmp_path.iterdir())
    assert all(getattr(job, name) is value for name, value in before.items())
    assert_same(job.net.weight, weight)
    assert type(job.optimizer.param_groups[0]["lr"]) is float


def test_a_buffer_that_would_stop_following_a_weight_is_refused(tmp_path):
    net = nn.PReLU(3)
    net.register_buffer("part", net.weight.detach()[1:])
    with pytest.raises(weft.SavedStepError, match="`part` shares memory with `weight`"):
        trained(net=net).step.save(tmp_path)


def test_a_step_that_has_not_run_is_refused(tmp_path):
    with pytest.raises(weft.SavedStepError, match="has not run yet"):
        make().step.save(tmp_path, *batch())
