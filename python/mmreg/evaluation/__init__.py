"""The accuracy of registration on labelled patients, from end systole to end diastole and back."""

from mmreg.evaluation.result import Evaluation, PairEvaluation
from mmreg.evaluation.run import evaluate
from mmreg.evaluation.scores import score_pair, summarize_scores

__all__ = ["Evaluation", "PairEvaluation", "evaluate", "score_pair", "summarize_scores"]
