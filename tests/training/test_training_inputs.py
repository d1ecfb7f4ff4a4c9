"""What each training setting changes in the first round's inputs and losses."""

import pytest

import track_transfer as tt
from track_transfer.pipeline.methods import resolve_training_methods
from track_transfer.pipeline.workspace import make_extractor
from track_transfer.training.optimizers import Muon, build_optimizers
from track_transfer.training.training_module import TrainingModule

DENSE_LOSSES = {"class", "box"}
MIST_LOSSES = {"tags", *(f"{name}{head}" for name in ("refine", "regress") for head in (1, 2, 3))}


class FirstRoundError(Exception):
    pass


@pytest.mark.parametrize(
    ("settings", "example_count", "loss_names"),
    [
        ([], 12 + 6, DENSE_LOSSES | MIST_LOSSES | {"siamese"}),
        (["crowds.composites=0", "mist.enabled=false"], 12, DENSE_LOSSES | {"siamese"}),
        (["motion.source=none", "detector.dense=false"], 12 + 6, MIST_LOSSES),
        (["motion.weight=0", "detector.labels=tags"], 12, MIST_LOSSES),
    ],
)
def test_settings_select_examples_and_losses(project, monkeypatch, settings, example_count, loss_names):
    example_counts, fit = [], TrainingModule.fit

    def record_examples(module, examples, *arguments):
        example_counts.append(len(examples))
        fit(module, examples, *arguments)

    def report_losses(_, losses, *__):
        raise FirstRoundError(set(losses(2)))

    monkeypatch.setattr(TrainingModule, "fit", record_examples)
    monkeypatch.setattr("track_transfer.training.training_module.train_model", report_losses)
    with pytest.raises(FirstRoundError) as raised:
        tt.train(project / "run", settings=settings, device="cpu")
    assert (example_counts, raised.value.args[0]) == ([example_count], loss_names)


def test_parameter_groups_set_optimizer_and_learning_rate(first_project, tmp_path):
    config = first_project.config.with_overrides({"detector.fine_tune": True, "training.learning_rate": 1})
    module = TrainingModule(("car",), make_extractor(config, "cpu", tmp_path), config, resolve_training_methods(config))
    actual = {
        id(parameter): (isinstance(optimizer, Muon), group["peak_rate"])
        for optimizer in build_optimizers(module, config.training, module.list_parameter_groups())
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    network = module.network
    assert actual[id(network.neck.reduce.weight)] == actual[id(network.mist.layers[1].weight)] == (True, 1)
    assert actual[id(network.neck.reduce.bias)] == actual[id(network.dense.classify.weight)] == (False, 1)
    slow_parameters = *module.backbone.parameters(), *network.mist.drop_block.parameters()
    assert {actual[id(parameter)] for parameter in slow_parameters} == {(False, 0.01)}
