"""A warm step as one CUDA graph."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from simulated import cross_entropy
from torch.testing import assert_close

import torchweft as weft
from torchweft.targets.cuda.device import shared_state

SEEN = []


@torch.library.custom_op("replay::note", mutates_args=())
def note(x: torch.Tensor) -> None:
    SEEN.append(x.to("cpu", copy=True))


note.register_fake(lambda x: None)
weft.register_effect(note)


class Job:
    def __init__(self, device, watch=lambda x: None, through=lambda x: x, **options):
        torch.manual_seed(0)
        self.device, self.weight = device, torch.randn(5, 3).to(device).requires_grad_()
        self.optimizer = torch.optim.Adam([self.weight], 0.1, foreach=False)

        self.clears_first = False

        def step(x, y):
            if self.clears_first:
                self.optimizer.zero_grad()
            logits = through(x.tanh() @ self.weight)
            watch(logits.detach())
            loss = cross_entropy(logits, y)
            loss.backward()
            self.optimizer.step()
            if not self.clears_first:
                self.optimizer.zero_grad()
            return loss.detach()

        self.step = step if device == "cpu" else weft.compile_step(step, self.optimizer, **options)

    def call(self, size=7, shift=0):
        x, y = torch.randn(size, 5), torch.randint(3, (size,)) + shift
        self.optimizer.param_groups[0]["lr"] *= 0.7
        return self.step(x.to(self.device), y.to(self.device))

    def train(self, sizes=(7,) * 6):
        losses = [self.call(size) for size in sizes]
        assert self.device == "cpu" or weft.explain(self.step).kernels
        return [loss.cpu() for loss in losses], self.weight.detach().cpu()


@pytest.mark.parametrize("sizes", [(7,) * 6, (7, 7, 7, 4, 7, 4, 7, 4, 7)])
def test_a_replay_sees_each_batch_and_rate_and_keeps_earlier_results(second_device, sizes):
    assert_close(Job(second_device).train(sizes), Job("cpu").train(sizes))


def warm_call(gpu, call):
    """The kinds of thing that it asks of the device."""
    gpu.log.clear(), gpu.operators.clear()
    call()
    return [entry.split()[0] for entry in gpu.log]


def test_a_warm_step_is_one_replay_and_waits_only_for_the_step_before(simulated):
    job = Job("meta")
    job.train()
    assert simulated.log.count("record") == 1
    assert warm_call(simulated, job.call) == ["upload", "replay", "download", "wait"]


def test_each_replay_draws_fresh_numbers(second_device):
    step = weft.compile_step(lambda x: F.dropout(F.dropout(x) @ x))
    ones = torch.ones(8, 8).to(second_device)
    step(ones)
    masks = {str(mask.cpu().tolist()) for mask in [step(ones) for _ in range(5)]}
    assert len(masks) == 5 and weft.explain(step).kernels


def test_a_weight_that_moves_is_followed(second_device):
    def story(job):
        job.train()
        job.weight.data = job.weight.detach() * 2
        return job.train()

    assert_close(story(Job(second_device)), story(Job("cpu")))


def test_a_bad_label_in_a_replay_raises_and_changes_nothing(second_device, monkeypatch):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")

    def story(job):
        job.train()
        with pytest.raises(IndexError, match="out of bounds"):
            job.call(shift=3)
        return job.train()

    assert_close(story(Job(second_device)), story(Job("cpu")))


@pytest.mark.parametrize("cuda_graphs", [True, pytest.param(False, marks=pytest.mark.long)])
def test_a_bad_label_stops_the_updates_until_the_next_step_raises(second_device, cuda_graphs):
    ours = Job(second_device, cuda_graphs=cuda_graphs)
    ours.train()
    assert ours.call(shift=3).cpu().isnan()
    with pytest.raises(IndexError, match="out of bounds") as raised:
        ours.call()
    assert "the training step before" in raised.value.__notes__[0]
    found = ours.train()

    theirs = Job("cpu")
    theirs.train()
    for _ in range(2):
        with pytest.raises(IndexError):
            theirs.call(shift=3)
    assert_close(found, theirs.train())


def test_a_bad_label_raises_in_its_own_step_if_that_reads_a_value(second_device):
    job = Job(second_device)
    inner = job.step
    job.step = weft.compile_step(lambda *batch: torch.tensor(inner(*batch).item()), job.optimizer)
    job.train()
    with pytest.raises(IndexError, match="out of bounds"):
        job.call(shift=3)


@pytest.mark.long
def test_a_bad_label_in_the_last_step_is_reported_at_exit(simulated):
    job = Job("meta")
    job.train()
    job.call(shift=3)
    with pytest.warns(UserWarning, match="made no update.*out of bounds"):
        shared_state(simulated).warn_of_unread_fault()


def test_a_fallback_that_only_queues_work_is_part_of_the_graph(simulated):
    def through(x):
        return x * torch.special.airy_ai(x.detach())

    job = Job("meta", through=through)
    assert_close(job.train(), Job("cpu", through=through).train())
    assert weft.explain(job.step).fallbacks == ["aten.special_airy_ai.default"]
    assert warm_call(simulated, job.call) == ["upload", "replay", "download", "wait"]


@pytest.mark.long
def test_a_fallback_that_waits_for_the_gpu_is_left_out_of_the_graph(simulated):
    def through(x):
        return x @ torch.linalg.matrix_exp(x[:3].detach())

    job = Job("meta", through=through)
    assert_close(job.train(), Job("cpu", through=through).train())
    assert warm_call(simulated, job.call).count("replay") == 1
    assert torch.ops.aten.linalg_matrix_exp.default in simulated.operators


def test_a_random_fallback_draws_anew_in_each_replay(simulated):
    step = weft.compile_step(lambda x: torch.poisson(x @ x) @ x)
    ones = torch.ones(8, 8).to("meta")
    assert len({str(step(ones).cpu().tolist()) for _ in range(6)}) == 6
    assert warm_call(simulated, lambda: step(ones)) == ["replay"]


def test_gradients_are_not_copied_unless_they_are_kept(simulated):
    def story(job):
        job.clears_first = True
        job.train()
        warm_call(simulated, job.call)
        clones = simulated.operators.count(torch.ops.aten.clone.default)
        kept = [(job.call(), job.weight.grad.view(-1)) for _ in range(4)]
        return clones, [gradient.cpu() for _, gradient in kept]

    job = Job("meta")
    clones, gradients = story(job)
    assert clones == 1  # The loss.
    assert "replay" in warm_call(simulated, job.call)
    assert_close(gradients, story(Job("cpu"))[1])


@pytest.mark.long
def test_graphs_share_one_arena_and_one_pool(simulated):
    def through(x):
        return x * torch.special.airy_ai(x.detach())

    def sizes():
        simulated.cuda.synchronize()
        pools = {pool: size for pool, size in simulated.cuda.reserved.items() if pool}
        return pools, shared_state(simulated).graph_memory().arena.size

    first = Job("meta", through=through)
    first.train()
    alone, second = sizes(), Job("meta", through=through)
    second.train()
    assert sizes() == alone and len(alone[0]) == 1 and alone[1] > 0
    assert simulated.log.count("record") == 2

    def story(jobs):
        torch.manual_seed(1)
        return [job.call(size).cpu() for size in (7, 300, 7, 300, 300, 7) for job in jobs]

    eager = [Job("cpu", through=through) for _ in range(2)]
    for job in eager:
        torch.manual_seed(0), torch.randn(5, 3)
        job.train()
    assert_close(story([first, second]), story(eager))
    assert sizes()[1] > alone[1]


@pytest.mark.long
def test_the_arena_goes_with_the_last_program(simulated):
    job = Job("meta")
    job.train()
    arena = weakref.ref(shared_state(simulated).graph_memory().arena)
    del job
    gc.collect()
    assert arena() is None


def through_the_backend(device, forwards):
    torch.manual_seed(0)
    weights = [torch.randn(4, 4).to(device).requires_grad_() for _ in range(2)]

    def model(x):
        return ((x @ weights[0]).tanh() @ weights[1]).square().sum()

    run, found = model if device == "cpu" else weft.compile(model), []

    def call():
        losses = [run(torch.randn(6, 4).to(device)) for _ in range(forwards)]
        for weight in weights:
            weight.grad = None
        for loss in losses:
            loss.backward()
        found.append([x.detach().to("cpu", copy=True) for x in (*losses, weights[0].grad)])

    for _ in range(5):
        call()
    return found, call


@pytest.mark.parametrize("forwards", [1, 2])
def test_the_backend_replays_its_forward_and_its_backward(second_device, forwards):
    assert_close(*(through_the_backend(device, forwards)[0] for device in (second_device, "cpu")))


def test_activations_pass_from_a_forward_to_its_backward_in_place(simulated):
    call = through_the_backend("meta", forwards=1)[1]
    assert warm_call(simulated, call) == ["replay", "replay"]
    aten = torch.ops.aten
    assert simulated.operators.count(aten.clone.default) == 1  # The loss.
    assert simulated.operators.count(aten.copy_.default) <= 3  # The batch twice, and the tangent.


@pytest.mark.long
def test_no_graph_is_made_where_its_copies_would_cost_more(simulated, monkeypatch):
    monkeypatch.setattr("torchweft.targets.cuda.graphs._BYTES_A_LAUNCH", 8)
    assert_close(Job("meta").train(), Job("cpu").train())
    assert "record" not in simulated.log


def test_an_effect_splits_the_replay(simulated):
    results = []
    for device in ("cpu", "meta"):
        SEEN.clear()
        job = Job(device, note)
        results.append((job.train(), SEEN.copy()))
    assert_close(*results)
    # The two launches before the effect are too few for a graph.
    assert warm_call(simulated, job.call) == ["launch", "upload", "replay", "download", "wait"]


def test_graphs_can_be_turned_off(simulated):
    assert_close(Job("meta", cuda_graphs=False).train(), Job("cpu").train())
    assert "launch" in simulated.log and "record" not in simulated.log


def test_another_stream_launches_kernels_one_by_one(simulated):
    job = Job("meta")
    job.train()
    simulated.log.clear()
    simulated.cuda.synchronize()
    simulated.cuda.stream = simulated.cuda.Stream()
    job.call()
    assert "launch" in simulated.log and "replay" not in simulated.log
