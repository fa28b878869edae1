"""What a DataLoader remembers between its passes, and where the next one starts."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

from feedline import _device, _native
from feedline.torch import _position, _sampling
from feedline.torch._config import Config
from feedline.torch._position import Position
from feedline.torch._router import Router
from feedline.torch._routes import Route


class PassHistory:
    def __init__(self) -> None:
        # Where the next pass starts, if that is not simply after the last.
        self.loaded: Position | None = None
        # The pass that was last begun or advanced.
        self.sampling: _sampling.SamplerPass | None = None
        self.route: Route | None = None
        self.router: Router | None = None
        self.transfer: _device.Transfer | None = None
        # The samplers of the passes that are still open.
        self.open: list[_sampling.SamplerPass] = []
        # For adapters: the steps that the next pass skips, and the seed and epoch for its RNG.
        self.skip = 0
        self.seed_and_epoch: Callable[[], tuple[int, int]] | None = None

    def position(self, *, unused: bool = False, length: int | None = None) -> Position:
        """`unused` leaves out the last batch. `length` ends the epoch after that many batches."""
        if self.loaded is not None or self.sampling is None:
            return self.loaded or Position()
        return self.sampling.snapshot(unused, length)

    def is_at_end_of(self, config: Config) -> bool:
        """Whether the sampler is set to the epoch that the loaded state has already finished."""
        loaded = self.loaded
        if loaded is None or not loaded.finished or loaded.sampler_epoch is None:
            return False
        ended = loaded.sampler_epoch
        loaded.sampler_epoch = None
        return _sampling.sampler_epoch(config.samplers()) == ended

    def load(self, state: Any, config: Config) -> None:
        position, is_own = _position.load(state, config.rank)
        if not is_own:
            _adapt_to_rank(position)
        stateful = _sampling.stateful(config.samplers())
        for sampler, own in zip(stateful, position.sampler_states, strict=False):
            sampler.load_state_dict(copy.deepcopy(own))
        if position.finished:
            _sampling.restore(_sampling.own_generators(config), position.opening)
        self.loaded = position
        self.set_loaded_epoch(config)

    def set_loaded_epoch(self, config: Config) -> int | None:
        """Sets the samplers to the epoch in which the loaded state resumes, if they have epochs."""
        if self.loaded is None or self.loaded.sampler_epoch is None:
            return None
        epoch = self.loaded.sampler_epoch + self.loaded.finished
        for sampler in (each for each in config.samplers() if hasattr(each, "set_epoch")):
            sampler.set_epoch(epoch)
        return epoch

    def next_position(self, config: Config, has_workers: bool) -> Position:
        """Persistent workers keep their base seed, as in torch."""
        if self.loaded is not None and not self.loaded.finished:
            return copy.deepcopy(self.loaded)
        if self.loaded is not None:
            last = self.loaded
            keeps_seed = config.persistent
            position = Position(last.epoch, base_seed=last.base_seed, reuse=last.reuse)
        elif self.sampling is not None:
            last = self.sampling.position
            keeps_seed = config.persistent and has_workers
            position = Position(last.epoch + 1, base_seed=last.base_seed, reuse=last.reuse + 1)
        else:
            position = Position()
            keeps_seed = False
        if not keeps_seed or position.base_seed is None:
            position.base_seed = None
            position.reuse = 0
        if self.seed_and_epoch is not None:
            seed, epoch = self.seed_and_epoch()
            position.reuse = epoch if config.persistent else 0
            position.base_seed = _native.mix_seeds([seed, epoch - position.reuse]) >> 2
        position.settled = self.skip
        self.skip = 0
        return position


def _adapt_to_rank(position: Position) -> None:
    """Keeps only the parts of another rank's position that are the same on all ranks."""
    position.checks = []
    if position.overtaking and not position.finished:
        yielded = position.yielded
        workers = len(position.taken)
        position.settled = max(yielded - position.overtaking, 0)
        position.early = []
        if workers:
            position.settled = 0
            position.taken = [0] * workers
            position.turn = 0
        warnings.warn(
            f"the state is another rank's and was saved out of order, so up to "
            f"{yielded - position.settled} batches come again; "
            "save each rank's state to avoid that",
            stacklevel=4,
        )
