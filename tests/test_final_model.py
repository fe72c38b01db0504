"""The model that trains on all images beside the folds, and the stored policy that new images are judged by."""

import json
import shutil

import numpy as np
import pytest
from helpers import held_out_logits, read_csv, tiny, write_images, write_manifest

import mcua_jax
from mcua_jax.data.sources import open_source
from mcua_jax.evaluation.scored import ScoredSet
from mcua_jax.evaluation.stored_policy import StoredPolicy
from mcua_jax.pipelines.new_data import open_unseen, score_unseen
from mcua_jax.run import CROSS_VALIDATION, TEST_SIDE, Run
from mcua_jax.training import finetune


def test_the_final_model_trains_on_every_image_and_changes_no_fold(trained, manifest, tmp_path, monkeypatch):
    examples = open_source(manifest).examples
    rows = [{"path": e.source, "label": e.label, "patient": e.patient, "split": "train"} for e in examples]
    rows += [row | {"split": "test"} for row in write_images(tmp_path, 2, first_seed=500)]
    split = write_manifest(tmp_path / "split.csv", rows)
    weights = np.zeros((4, len(rows)))
    take, batch = finetune.DeviceRows.take, finetune.PatchBatch

    def noting_take(self, indices):
        noting_take.images = indices
        return take(self, indices)

    def noting_batch(*fields):
        made = batch(*fields)
        np.add.at(weights, (np.arange(4)[:, None], noting_take.images[made.picks]), made.example_weights)
        return made

    monkeypatch.setattr(finetune.DeviceRows, "take", noting_take)
    monkeypatch.setattr(finetune, "PatchBatch", noting_batch)
    result = mcua_jax.train(tiny(final_model=True), split, tmp_path / "run")
    run = Run.open(result.folder)

    folds = run.images().folds
    assert (weights > 0).tolist() == [((folds != number) & (folds >= 0)).tolist() for number in range(4)]
    np.testing.assert_allclose(weights[3].sum(), weights[0].sum(), rtol=0.1)
    np.testing.assert_allclose(held_out_logits(run.folder), held_out_logits(trained), atol=1e-3)
    assert "One model, trained on all of these" in result.metrics["methods"]

    stored = run.logits(TEST_SIDE).members["mc_dropout"]
    again = score_unseen(run, open_unseen(run, split))
    assert stored.shape[:2] == (6, 1)
    np.testing.assert_allclose(again.logits.members["mc_dropout"], stored, atol=1e-4)
    np.testing.assert_allclose(again.reference_distances, ScoredSet.of_run(run).reference_distances, rtol=1e-3)
    for fold in range(3):
        shutil.rmtree(run.checkpoint("tiny", f"fold{fold}"))
    predicted = mcua_jax.predict(run.folder, [tmp_path / row["path"] for row in rows[-6:]]).values()
    for prediction, row in zip(predicted, read_csv(run.folder / "predictions.csv"), strict=True):
        assert (prediction.prediction, prediction.referral) == (row["prediction"], row["referral"])
        assert prediction.probabilities["sparse"] == pytest.approx(float(row["p_sparse"]), abs=1e-3)


@pytest.mark.parametrize("threshold", [None, 0.02])
def test_predict_reads_no_training_logits_and_answers_as_if_it_had(threshold, run_copy, tmp_path, monkeypatch):
    write_images(tmp_path / "new", 2, first_seed=500)
    with monkeypatch.context() as patch:
        patch.delattr(Run, "logits")
        patch.delattr(Run, "images")
        from_stored = mcua_jax.predict(run_copy, tmp_path / "new", threshold=threshold)
    shutil.rmtree(run_copy / "policy")
    assert from_stored == mcua_jax.predict(run_copy, tmp_path / "new", threshold=threshold)


def test_a_stored_policy_that_is_edited_damaged_or_out_of_date_is_not_used(run_copy):
    run, file = Run.open(run_copy), run_copy / "policy/policy.json"
    fitted, text = StoredPolicy.open(run), file.read_text()
    file.write_text(json.dumps(json.loads(text) | {"threshold": 9}))
    assert StoredPolicy.open(run).threshold == fitted.threshold
    file.write_text(text)
    labels = np.load(run_copy / "policy/labels.npy")
    np.save(run_copy / "policy/labels.npy", labels[::-1])
    assert np.array_equal(StoredPolicy.open(run).labels, labels)
    np.save(run_copy / "policy/labels.npy", labels)
    logits = run.logits(CROSS_VALIDATION)
    logits.members["mc_dropout"] *= 2
    run.save_logits(CROSS_VALIDATION, logits)
    assert StoredPolicy.open(run).threshold != fitted.threshold
