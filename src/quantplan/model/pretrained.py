"""A checkpoint as a model for its user to run, train or save."""

from transformers import PreTrainedModel

from quantplan.checkpoint.scaled import declared_dtype
from quantplan.checkpoint.weights import Weights
from quantplan.model.loader import StreamedModel


def load_pretrained(weights: Weights, trust_remote_code: bool = False) -> PreTrainedModel:
    """What `from_pretrained` would return if the checkpoint held its dequantized weights."""
    checkpoint = weights.checkpoint
    streamed = StreamedModel(weights, "cpu", declared_dtype(checkpoint.config), trust_remote_code)
    streamed.fill(streamed.read(streamed.names()))
    model, lineage = streamed.model, streamed.lineage
    # Told what the files lack, transformers also ties a stored copy, unless its values differ.
    model.tie_weights(lineage.ties.keys() - lineage.recipes.keys(), recompute_mapping=False)
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    model.name_or_path = model.config.name_or_path = checkpoint.source
    if model.can_generate():
        model.adjust_generation_fn(
            generation_config=None,
            from_auto_class=True,
            from_pipeline=None,
            pretrained_model_name_or_path=str(checkpoint.folder()),
            cache_dir=None,
            force_download=False,
            proxies=None,
            local_files_only=True,
            token=None,
            revision=None,
            subfolder="",
            trust_remote_code=trust_remote_code,
        )
    return model
