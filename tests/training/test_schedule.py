from cvunet.core.plans import Schedule
from cvunet.runtime.distributed import DistributedContext
from cvunet.training.schedule import TrainingBudget, compute_learning_rate_factor
from cvunet.training.state import RunState


def test_time_limit_includes_full_schedule_and_final_validation():
    now, factors = [2.0], []
    state = RunState(
        seed=0, epochs=None, minutes=2, batch_size=1, data_digest="", validation_seconds=[20]
    )
    budget = TrainingBudget(state, 10, 0, DistributedContext(), 0.0, lambda: now[0])
    schedule = Schedule(epochs=1, steps_per_epoch=10, validate_every_epochs=1)
    while not budget.is_finished:
        factors.append(compute_learning_rate_factor(budget.progress, schedule))
        now[0] += 0.5
        budget.count_step()
    assert 110 < now[0] + 20 <= 120
    assert max(factors[0], factors[-1]) < 0.02 < 0.99 < max(factors)
