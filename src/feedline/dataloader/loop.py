"""One loop over a DataLoader: its start, which draws what torch's would, and its resumption."""

import contextlib
import itertools
import warnings
from concurrent.futures import Future
from typing import Any, Self

import torch
from torch.utils.data import IterableDataset
from torch.utils.data._utils import pin_memory

from feedline.core.errors import FeedlineError, UsageError
from feedline.dataloader import feeds
from feedline.dataloader.crew import Crew
from feedline.dataloader.fetchers import Recipe
from feedline.dataloader.state import Causes, Place, other_loader_error
from feedline.loader.frameworks.target import copier

_runs = itertools.count(1)


class Loop:
    """Not a generator: as with torch's, it goes on after a batch that was an error."""

    def __init__(self, loader: Any, feed: feeds.Feed, place: Place, crew: Crew | None) -> None:
        self._loader, self._feed, self._place, self._crew = loader, feed, place, crew
        self._pins = loader.pin_memory and _can_pin()
        self._copier = copier() if self._pins else None
        self._pinned: Future[Any] | None = None  # The next batch, if it had come in time.

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        self._loader._loaded = None  # Until now, a new loop would have gone on from it too.
        if self._place.is_over:
            raise StopIteration
        try:
            arrival = self._feed.take()
        except StopIteration:
            self._place.is_over = True
            raise
        except BaseException as error:
            # Ctrl-C can strike anywhere, and the sure way back to a known state is to end them.
            if self._crew and not isinstance(error, feeds.TimedOutError):
                self._crew.stop()
            raise
        self._place.taken += 1
        try:
            return self._pin(arrival) if self._pins else arrival()
        except StopIteration as error:  # It would pass for the end of the epoch.
            raise RuntimeError("The dataset or collate_fn raised StopIteration.") from error

    def _pin(self, arrival: feeds.Arrival) -> Any:
        """A batch ahead and in a thread, so that the copy overlaps the trainer's step."""
        assert self._copier is not None
        pinned, self._pinned = self._pinned, None
        if upcoming := self._feed.peek():
            self._pinned = self._copier.submit(_pinned, upcoming, _device())
        return pinned.result() if pinned else pin_memory.pin_memory(arrival())


def _can_pin() -> bool:
    if torch.accelerator.is_available() and torch.accelerator.current_accelerator().type != "mps":
        return True
    warnings.warn("pin_memory=True has no effect, since no accelerator can use it.", stacklevel=4)
    return False


def _device() -> int:
    return int(torch.accelerator.current_device_index())


def _pinned(arrival: feeds.Arrival, device: int) -> Any:
    torch.accelerator.set_device_index(device)  # Or this thread would open a context on GPU 0.
    torch.set_num_threads(1)  # For this thread alone, as in torch's own.
    return pin_memory.pin_memory(arrival())


class Start:
    """The beginning of a loop, anew or from a saved place."""

    def __init__(self, loader: Any, recipe: Recipe, crew: Crew | None, place: Place) -> None:
        self._loader, self._recipe, self._crew, self._place = loader, recipe, crew, place
        self._causes: Causes = loader._causes
        self._is_iterable = isinstance(loader.dataset, IterableDataset)

    def anew(self, former: Place) -> feeds.Feed:
        """It calls the sampler and draws from the generator as torch does, in the same order."""
        loader, place = self._loader, self._place
        if loader.persistent_workers and former.seed is not None:
            place.seed, place.history = (former.seed + 2**40 + 1) % 2**62, former.history + 1
            return self._feed(self._draws())
        draws = self._draws()
        seed = torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
        place.seed = int(seed.item())
        return self._feed(self._draws() if loader.num_workers else draws)

    def resumed(self, saved: Place) -> feeds.Feed:
        place, causes = self._place, self._causes
        if saved.shape != place.shape:
            raise other_loader_error(f"that had {saved.shape}, and this has {place.shape}")
        is_own, is_alike = saved.rank == place.rank, saved.is_like(place)
        if self._is_iterable and not is_alike:
            raise _other_rank_error(saved, place)
        place.seed, place.history, before = saved.seed, saved.history, causes.snapshot()
        causes.set_epochs(saved.starts[0])
        if is_alike:
            causes.set_generators(saved.starts[0])
        draws = self._draws()
        if draws is None:
            feed = self._feed(None)
            self._replay_batches(feed, saved, is_own)
        else:
            if is_alike and len(saved.starts) > 1:
                causes.set_generators(saved.starts[1])
                causes.set_epochs(saved.starts[1])
            self._replay_draws(draws, saved, is_own)
        if not is_alike and causes.snapshot().generators != before.generators:
            raise _other_rank_error(saved, place)
        if is_alike and saved.now:
            causes.go_on_from(saved)
        return feed if draws is None else self._feed(draws)

    def _draws(self) -> feeds.Draws | None:
        self._place.starts = [self._causes.snapshot()]
        if self._is_iterable:
            return None
        sampler = iter(self._loader._index_sampler)
        return feeds.Draws(sampler, self._place, self._causes, self._crew is not None)

    def _feed(self, draws: feeds.Draws | None) -> feeds.Feed:
        place, recipe, crew = self._place, self._recipe, self._crew
        if crew is None:
            return feeds.SampledHere(draws, recipe) if draws else feeds.IteratedHere(place, recipe)
        crew.renew(recipe)
        if draws:
            return feeds.Sampled(draws, place, crew)
        run = 0 if self._loader.persistent_workers else next(_runs)
        return feeds.Iterated(run, place, crew, recipe.num_workers)

    def _replay_draws(self, draws: feeds.Draws, saved: Place, is_own: bool) -> None:
        """No sample is loaded for it."""
        place = self._place
        while draws.count < max(saved.drawn, saved.taken) and not draws.has_ended:
            if draws.draw() and draws.count <= saved.taken:
                draws.ready.clear()
        if is_own and place.checksums != saved.checksums:
            raise FeedlineError(
                "The sampler has given other indices than when this state was saved, so going on "
                "would lose or repeat samples. Build it with the same data and weights, and if it "
                "has set_epoch, call that as it was called then. A sampler that draws while the "
                "loop runs needs a generator of its own, and one that follows the training can "
                "resume only between epochs."
            )
        place.taken = saved.taken

    def _replay_batches(self, feed: feeds.Feed, saved: Place, is_own: bool) -> None:
        place = self._place
        with contextlib.suppress(StopIteration):
            while place.taken < saved.taken:
                feed.take()
                place.taken += 1
        known = saved.checksums.get(saved.taken) if is_own else None
        if (is_own and place.taken < saved.taken) or known not in (
            None,
            place.checksums.get(place.taken),
        ):
            raise FeedlineError(
                f"The dataset's first {saved.taken} batches are not those that it gave before this "
                "state was saved, so going on would lose or repeat samples. Keep its data and its "
                "epoch as they were, and make __iter__ draw only from the global generators or "
                "from seeded ones."
            )


def _other_rank_error(saved: Place, place: Place) -> UsageError:
    return UsageError(
        f"This is the state of rank {saved.rank}, whose random numbers are not those of rank "
        f"{place.rank}. Save and load each rank's own state, or seed all ranks alike."
    )
