"""Dynamic loss scaling, which keeps fp16 gradients from underflowing.

The loss is multiplied by the scale before the backward pass. A step whose gradients overflow is skipped and halves the
scale, and a long run of finite steps doubles it.
"""

INITIAL_LOSS_SCALE = 2.0**16
_GROWTH_INTERVAL = 1000  # in steps


def update_loss_scale(loss_scale: float, steps_at_scale: int, has_overflow: bool) -> tuple[float, int]:
    """Return the next step's loss scale, and the number of steps for which it has been unchanged."""
    if has_overflow:
        return max(loss_scale / 2, 1.0), 0
    if steps_at_scale + 1 == _GROWTH_INTERVAL:
        return loss_scale * 2, 0
    return loss_scale, steps_at_scale + 1
