import torch

from fmhatune.devices import gpu_worker


class Station(gpu_worker.Station):
    """A contender named "faulty" fails an assertion on the card, which poisons the context as a bad access does."""

    def _kernel(self, contender):
        if contender.maker == "faulty":
            return lambda call: call.q[torch.tensor([2**20], device="cuda")]
        return super()._kernel(contender)
