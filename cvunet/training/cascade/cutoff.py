"""Selection of the minimum score of a finding, on validation cases."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit, logit

from cvunet.evaluation.matching import CaseOutcome, collect_scores

# The cost of a missed aneurysm, in false positives.
MISS_COST = 3.0
# In logits. Soft thresholding puts the cutoff in the middle of a gap between scores.
SCORE_TEMPERATURE = 0.7
# The penalty per squared logit of distance from the prior, since validation has few lesions.
PRIOR_CUTOFF, PRIOR_WEIGHT = 0.5, 0.35


def choose_cutoff(outcomes: Sequence[CaseOutcome]) -> float:
    """Return the cutoff of minimum cost for `outcomes`, or `PRIOR_CUTOFF` if none has a lesion."""
    if not any(case.lesions for case in outcomes):
        return PRIOR_CUTOFF
    true, false = (logit(np.clip(scores, 1e-6, 1 - 1e-6)) for scores in collect_scores(outcomes))
    cutoffs = np.linspace(-4, 6, 201)
    misses = expit((cutoffs[:, None] - true) / SCORE_TEMPERATURE).sum(axis=1)
    false_positives = expit((false - cutoffs[:, None]) / SCORE_TEMPERATURE).sum(axis=1)
    penalty = PRIOR_WEIGHT * (cutoffs - logit(PRIOR_CUTOFF)) ** 2
    cost = MISS_COST * misses + false_positives + penalty
    return round(float(expit(cutoffs[np.argmin(cost)])), 4)
