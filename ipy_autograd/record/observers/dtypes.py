"""Notes where float16, bfloat16 and float64 values first had that dtype."""

from __future__ import annotations

import torch

from ..observer import Observer, Op

_TRACKED = (torch.float16, torch.bfloat16, torch.float64)


class DtypeObserver(Observer):
    """Sets `StorageRecord.converted`. A value that came in unseen, as from numpy, gets none."""

    def after_untracked_op(self, op: Op) -> None:
        for output in op.outputs:
            if output.dtype in _TRACKED and not (op.wrote or op.call.special):
                self._note(op, output)

    def _note(self, op: Op, output: torch.Tensor) -> None:
        if (memory := self.ledger.find(output)) is None or memory.converted:
            return
        alike = [self.ledger.find(tensor) for tensor in op.inputs if tensor.dtype == output.dtype]
        earlier = (source.converted for source in alike if source and source.converted)
        memory.converted = next(earlier, None) if alike else op.event
