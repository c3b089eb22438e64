import logging.handlers
import warnings
from pathlib import Path

from checks import local, refused, run_checks, take
from lightning_model import fit, saving

import feedline as fl
from support import ids, number_files, number_stream, numbers, run

warnings.filterwarnings("error", message=".*(not resumable|read again)")
TRAINING, VALIDATION = numbers(8).shuffle().batch(2), numbers(8).batch(2)
STREAM = number_stream(number_files(Path(), [9, 11])).shuffle().repeat().batch(2)


log = logging.handlers.BufferingHandler(1000)
logging.getLogger("feedline").addHandler(log)
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


def loaders(data):
    return local(data, to="torch", device="cpu"), local(VALIDATION, to="torch")


def check_every_kind_of_checkpoint_resumes_at_the_next_batch():
    moments = [
        ({"every_n_train_steps": 1}, [4, 5]),
        ({"save_on_train_epoch_end": True}, [4]),
        ({"save_on_train_epoch_end": False}, [2, 4]),
    ]
    for name, data in {"indexed": TRAINING, "stream": STREAM.take(4)}.items():
        for number, (when, steps) in enumerate(moments):
            folder = f"{name}{number}"
            whole = fit(*loaders(data), callbacks=saving(folder, **when), val_check_interval=2)
            assert whole.trained == ids(run(data, epochs=3))
            for step in steps:
                path = f"{folder}/step={step}.ckpt"
                resumed = fit(*loaders(data), resume=path, val_check_interval=2)
                assert resumed.trained == whole.trained[step:], path
                replays = any("epochs follow on" in record.msg for record in log.buffer)
                assert not replays, path
                log.flush()


def check_passes_that_are_abandoned():
    model = fit(*loaders(TRAINING), limit_train_batches=3, num_sanity_val_steps=2)
    assert model.trained == [b for n, b in enumerate(ids(run(TRAINING, epochs=3))) if n % 4 < 3]
    assert model.validated == ids(run(VALIDATION))[:2] + ids(run(VALIDATION, epochs=3))


def check_a_limited_epoch_resumes_and_a_look_costs_nothing():
    expected = ids(run(TRAINING, epochs=3))
    for limit in (1, 3):
        training, _ = loaders(TRAINING)
        next(iter(training))
        options = {"limit_train_batches": limit}
        whole = fit(training, callbacks=saving(f"limit{limit}", every_n_train_steps=1), **options)
        assert whole.trained == [batch for n, batch in enumerate(expected) if n % 4 < limit]
        for step in (1, limit + 1):
            resumed = fit(loaders(TRAINING)[0], resume=f"limit{limit}/step={step}.ckpt", **options)
            assert resumed.trained == whole.trained[step:], (limit, step)


def check_a_loader_that_is_cycled_beside_a_longer_one_resumes():
    def both():
        return [local(numbers(16).batch(2), to="torch"), local(TRAINING.take(3), to="torch")]

    whole = fit(both(), callbacks=saving("cycled", every_n_train_steps=5))
    assert fit(both(), resume="cycled/step=5.ckpt").trained == whole.trained[5:]


def check_endless_validation_starts_anew_each_time():
    endless = number_stream(number_files(Path(), [9, 11]), open_files=1).repeat().batch(2)
    model = fit(loaders(TRAINING)[0], local(endless, to="torch"), limit_val_batches=2)
    assert model.validated == [[0, 1], [2, 3]] * 4


def check_a_loader_that_lightning_would_read_ahead_is_refused():
    with refused(r"Lightning does this.*take\(steps\)"):
        fit(local(TRAINING.repeat(), to="torch"), max_steps=5)


def check_an_endless_stream_or_mix_is_not_begun_anew_in_each_epoch():
    for data in (STREAM, fl.mix([numbers(40), numbers(2)], [3, 1]).repeat().batch(2)):
        with refused(r"anew in each epoch.*take\(steps\)"):
            fit(local(data, to="torch"), limit_train_batches=2)
        assert fit(local(data.take(2), to="torch")).trained == ids(take(local(data), 6))


run_checks(globals())
