"""`DataLoader`: torch's own class, with another way to run a loop."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec
from torch.utils import data

from feedline.core.callers import lightning_trainer
from feedline.core.errors import UsageError, one_of
from feedline.dataloader import for_accelerate, for_lightning, inherited, state
from feedline.dataloader.crew import Crew
from feedline.dataloader.fetchers import Recipe
from feedline.dataloader.loop import Loop, Start
from feedline.dataloader.state import Causes, Place
from feedline.dataset.dataset import Dataset
from feedline.loader.loader import Loader
from feedline.service.net.listener import Address
from feedline.workers.pool.embedded import begin_imports

_RUNNING = ("_crew", "_causes", "_place")


class DataLoader(data.DataLoader):  # type: ignore[misc]
    """Takes the place of torch's DataLoader, with the same arguments, attributes and batches.

    It also survives the death of a worker, resumes at the next batch, and gives a map-style dataset
    the same random numbers with any number of workers. Its workers are kept
    between epochs, so make the loader once. It needs torch.

    Args:
        dataset: A map-style or an iterable dataset. Workers get a pickled copy.
        batch_size: The number of samples in a batch. `None` turns batching off.
        shuffle: If true, the samples come in a new random order in each epoch.
        sampler: Yields the index of each sample, in place of `shuffle`. To divide the data among
            ranks, pass a `DistributedSampler`.
        batch_sampler: Yields the list of indices for each batch, in place of `batch_size`,
            `shuffle`, `sampler` and `drop_last`.
        num_workers: The number of worker processes. With 0, batches are made in this process.
        collate_fn: A function that makes a batch of a list of samples.
        pin_memory: If true, tensors are copied into pinned memory, for a faster transfer to a GPU.
        drop_last: If true, a last batch that is short is left out.
        timeout: The most seconds to wait for a batch, apart from the workers' start. 0 is no limit.
        worker_init_fn: A function that each worker calls with its id when it starts.
        multiprocessing_context: Has no effect, since the trainer is never forked.
        generator: The torch generator that decides the order and the workers' seeds.
        prefetch_factor: The least number of batches that each worker makes ahead.
        persistent_workers: If true, an iterable dataset keeps its state between epochs, and seeds
            are drawn as torch then draws them. The processes stay in either case.
        pin_memory_device: The device to pin memory for, as in torch.
        in_order: Has no effect, since batches always come in order.
        service: The `"host:port"` of a service whose workers make the batches.
        trust_service: If true, the service may send any pickled object, and so can run code in this
            process. By default it can send only data.

    Attributes:
        dataset: The dataset, as in torch. Torch's other attributes are there too.
        batch_size: The number of samples in a batch.
        num_workers: The number of worker processes.
        collate_fn: The function that makes a batch.
        worker_init_fn: The function that each worker calls when it starts.
        service: The service's address, or `None`.
        trust_service: Whether the service may send pickles.
    """

    _crew: Crew | None = None
    _causes: Causes | None = None
    _place: Place | None = None  # Of the latest loop.
    _loaded: Place | None = None  # Until a loop has gone on from it.

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        service: str | None = None,
        trust_service: bool = False,
    ) -> None:
        _check_dataset(dataset)
        one_of("trust_service", trust_service, (True, False))
        if service is not None:
            Address.parse(service)
        # Lightning copies a loader from this call's keywords and from what is set after it.
        super().__init__(
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=num_workers,
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        self.service, self.trust_service = service, trust_service
        if self.num_workers and service is None:
            begin_imports((data, dataset, collate_fn, worker_init_fn))

    def __iter__(self) -> Loop:
        """Start one epoch, and return an iterator over its batches."""
        recipe = Recipe(
            *(self.dataset, self.collate_fn, self.worker_init_fn, self.num_workers),
            *(self.batch_size, self._auto_collation, self.drop_last),
        )
        crew, saved = self._crew_for(recipe), self._loaded
        self._causes = causes = Causes(self, runs_here=crew is None)
        place = self._new_place(causes)
        start, place.is_over = Start(self, recipe, crew, place), False
        if saved and not saved.is_over:
            feed = start.resumed(saved)
        else:
            if saved and saved.now and saved.is_like(place):
                causes.go_on_from(saved)
            feed = start.anew(saved or self._place or place)
        # After a checkpoint, Lightning starts a loop before it sets the sampler's epoch.
        if self.num_workers and not (saved and lightning_trainer()):
            feed.fill()
        self._place = place
        return Loop(self, feed, place, crew)

    def state_dict(self) -> dict[str, Any]:
        """Return the place in the latest loop, as a dict that can be saved as JSON.

        It counts only the batches that you have taken. Each rank has its own state.
        """
        if (place := self._loaded) is None:
            causes = self._causes or Causes(self, runs_here=not (self.num_workers or self.service))
            place = self._place or self._new_place(causes)
            place = msgspec.structs.replace(place, now=causes.snapshot())
        return state.save(for_lightning.places(place, has_length=self._length() is not None))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore a saved place, so that the next loop gives the rest of the saved one.

        If the saved loop had run to its end, the next loop is a whole new epoch.

        Args:
            state_dict: What `state_dict` returned, for a loader with the same dataset and batches.
        """
        saved = state.load(state_dict, _rank())
        if saved.is_over and saved.now:  # Now, so that the program's own `set_epoch` comes later.
            Causes(self, runs_here=False).set_epochs(saved.now)
        self._loaded = saved

    def close(self) -> None:
        """End the workers now, rather than when the loader is dropped.

        Another loop starts new ones.
        """
        if self._crew:
            self._crew.stop()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _RUNNING}

    @property
    def multiprocessing_context(self) -> Any:
        """The argument of that name. It has no effect, since the trainer is never forked."""
        for_accelerate.follow()  # It reads this just before it builds its copy.
        return super().multiprocessing_context

    @multiprocessing_context.setter
    def multiprocessing_context(self, context: Any) -> None:
        data.DataLoader.multiprocessing_context.fset(self, context)

    def _like_this(self, *arguments: Any, **options: Any) -> "DataLoader":
        new = DataLoader(*arguments, **options, service=self.service)
        new.trust_service, new._loaded = self.trust_service, self._loaded
        return new

    def _crew_for(self, recipe: Recipe) -> Crew | None:
        options = self.num_workers, self.service, self.service is None or self.trust_service
        if not (self.num_workers or self.service):
            self._crew = None
            return None
        if self._crew is None or (self._crew.options, self._crew.owner) != (options, os.getpid()):
            self._crew = Crew(recipe, *options[1:])
        self._crew.timeout = self.timeout
        self._crew.ahead = self.num_workers * (self.prefetch_factor or 2)
        return self._crew

    def _new_place(self, causes: Causes) -> Place:
        shape = f"batch_size={self.batch_size}"
        if isinstance(self.dataset, data.IterableDataset):
            shape += f" and num_workers={self.num_workers}"
        else:
            shape += f" and {self._length() or 'no count of'} batches"
        return Place(_rank(), shape, causes.main.initial_seed())

    def _length(self) -> int | None:
        try:
            return len(self)
        except (TypeError, NotImplementedError):
            return None


def _rank() -> int:
    return (inherited.ranks() or (0, 1))[0]


def _check_dataset(dataset: object) -> None:
    if isinstance(dataset, Dataset | Loader):
        raise UsageError(
            f"DataLoader takes torch's datasets, not a {type(dataset).__name__} of Feedline's own. "
            "Run a pipeline with fl.Loader(data, to='torch')."
        )
    if isinstance(dataset, data.IterDataPipe):
        raise UsageError(
            f"DataLoader cannot shard or shuffle a DataPipe such as {type(dataset).__name__}. Put "
            "it in an IterableDataset that shards itself by get_worker_info()."
        )
