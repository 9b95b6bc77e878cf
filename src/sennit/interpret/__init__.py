"""Another library's model: recording its activations, judging an autoencoder in it, steering, and the report."""

from sennit.data.hookpoints import Hookpoint
from sennit.interpret.jobs import capture, train
from sennit.interpret.judging import evaluate
from sennit.interpret.recording import activations
from sennit.interpret.report.reporting import features
from sennit.interpret.steering import Continuations, attach, steer

__all__ = ["Continuations", "Hookpoint", "activations", "attach", "capture", "evaluate", "features", "steer", "train"]
