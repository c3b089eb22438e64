import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration, ParallelismConfig
from accelerate.state import AcceleratorState, GradientState
from checks import join_ranks, local, refused, run_checks

from support import ids, numbers

RANK = join_ranks()
DATA = numbers(20).batch(2)


def accelerator_with(**options):
    AcceleratorState._reset_state()
    GradientState._reset_state()
    return Accelerator(cpu=True, **options)


def train(steps_of, data=DATA, **options):
    """At each step, whether gradients were synced and how much of the schedule was left."""
    accelerator, loader, steps = accelerator_with(**options), local(data, to="torch"), []
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps_of(loader))
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
    assert len(loader) == 5
    for batch in loader:
        next(iter(local(DATA)))  # A loop that is left must not hide this one.
        with accelerator.accumulate(model):
            accelerator.backward(model(batch["id"].float()[:, None]).mean())
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        steps.append((accelerator.sync_gradients, round(schedule.get_last_lr()[0], 3)))
    assert not GradientState().in_dataloader
    return steps


def check_a_schedule_ends_with_the_training():
    joint = numbers(20).batch(global_size=4)
    for counted in ([len], [lambda _: len(local(DATA))], [lambda _: len(joint), joint]):
        with refused(r"step 2 times.*len\(loader\).*split_batches=True"):
            train(*counted)
    expected = [(True, left) for left in (0.8, 0.6, 0.4, 0.2, 0)]
    assert train(len, dataloader_config=DataLoaderConfiguration(split_batches=True)) == expected
    assert train(lambda _: len(DATA)) == expected
    assert train(lambda _: 5 * 2) == expected  # As accelerate asks of a fixed number of steps.


def check_the_last_steps_of_an_epoch_sync():
    steps = train(lambda _: 2 * 2, gradient_accumulation_steps=3)
    assert steps == [(False, 1), (False, 1), (True, 0.5), (False, 0.5), (True, 0)]


def check_gathered_metrics_leave_out_filler():
    accelerator = accelerator_with()
    loader = accelerator.prepare(local(numbers(7).batch(2, remainder="pad"), to="torch"))
    gathered = [accelerator.gather_for_metrics(batch["id"]) for batch in loader]
    assert torch.cat(gathered).tolist() == list(range(7))


def check_a_loader_inside_a_prepared_dataloader_is_not_divided_twice():
    def gathered(**ranks):
        class Wrapped(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(local(numbers(8), **ranks))

        accelerator = accelerator_with()
        batches = accelerator.prepare(torch.utils.data.DataLoader(Wrapped(), batch_size=2))
        return [accelerator.gather(batch["id"]).tolist() for batch in batches]

    assert gathered(rank=0, world_size=1) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    with refused("divides among the ranks again.*rank=0 and world_size=1"):
        gathered()


def check_the_parts_of_a_model_get_the_same_rows():
    accelerator_with().state.parallelism_config = ParallelismConfig(tp_size=2)  # It wants GPUs.
    assert ids(local(DATA)) == [[n, n + 1] for n in range(0, 20, 2)]
    with refused("parallelism_config several processes.*rank=0 and world_size=1"):
        iter(local(DATA, rank=RANK, world_size=2))
    accelerator_with().state.parallelism_config = ParallelismConfig(sp_size=2)
    with refused("sp_size=2.*deepspeed_ulysses_dl_adapter"):
        iter(local(DATA))


def check_an_accelerator_that_misses_the_other_ranks_hides_none():
    state = accelerator_with().state
    state.parallelism_config, state.num_processes = ParallelismConfig(), 1
    assert len(list(local(DATA))) == 5


run_checks(globals())
dist.destroy_process_group()
