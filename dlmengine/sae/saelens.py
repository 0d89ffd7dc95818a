"""SAELens's files, from before and after its version 6."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, PositiveFloat

from dlmengine.errors import LoadError
from dlmengine.io.files import read_json, read_tensors
from dlmengine.sae.model import SAE, Normalization
from dlmengine.sae.reading import batch_threshold, check_agree, exactly, layer_of, settings

# Where the SAE came from, and how it was trained: a run's checkpoints hold its whole config.
# A `finetuning_scaling_factor` is judged by its tensor.
_HARMLESS = """
    act_store_device adam_beta1 adam_beta2 autocast autocast_lm aux_loss_coefficient
    b_dec_init_method cached_activations_path checkpoint_path compile_llm compile_sae context_size
    dataset_path dataset_trust_remote_code dead_feature_threshold dead_feature_window
    decoder_heuristic_init decoder_heuristic_init_norm decoder_init_norm decoder_orthogonal_init
    device disable_concat_sequences dtype eval_batch_size_prompts eval_every_n_wandb_logs
    exclude_special_tokens expansion_factor feature_sampling_window finetuning_method
    finetuning_scaling_factor finetuning_tokens from_pretrained_path hook_eval hook_layer
    hook_point_layer init_encoder_as_decoder_transpose is_dataset_tokenized jumprelu_bandwidth
    jumprelu_init_threshold jumprelu_sparsity_loss_mode jumprelu_ste_to_input jumprelu_tanh_scale
    l0_coefficient l0_warm_up_steps l1_coefficient l1_warm_up_steps llm_compilation_mode
    log_activations_store_to_wandb log_optimizer_state_to_wandb log_to_wandb lp_norm lr
    lr_decay_steps lr_end lr_scheduler_name lr_warm_up_steps matryoshka_widths model_class_name
    model_kwargs model_name mse_loss_normalization n_batches_in_buffer n_checkpoints n_eval_batches
    n_restart_cycles neuronpedia_id noise_scale normalize_sae_decoder num_dead_features
    pre_act_loss_coefficient prepend_bos resume run_name sae_compilation_mode
    sae_lens_training_version sae_lens_version scale_sparsity_penalty_by_decoder_norm seed
    seqpos_slice sequence_separator_token store_batch_size_prompts streaming target_l0
    tokens_per_buffer topk_threshold_lr train_batch_size_tokens training_architecture
    training_architecture_details training_tokens use_cached_activations use_ghost_grads
    use_matryoshka_aux_loss use_sparse_activations verbose wandb_entity wandb_id
    wandb_log_frequency wandb_project
"""
_RENAMED = {
    "hook_point": "hook_name",
    "hook_point_head_index": "hook_head_index",
    "activation_fn": "activation_fn_str",
}


class _Config(BaseModel):
    architecture: Literal["standard", "jumprelu", "topk", "batchtopk", "matryoshka_batchtopk"] = (
        "standard"
    )
    activation_fn_str: Literal["relu", "topk"] = "relu"
    d_in: int | None = None
    d_sae: int | None = None
    k: PositiveFloat | None = None  # for BatchTopK, a mean
    apply_b_dec_to_input: bool = True
    rescale_acts_by_decoder_norm: bool = False
    normalize_activations: Normalization = "none"
    reshape_activations: Literal["none"] = "none"
    hook_name: str | None = None
    hf_hook_name: str | None = None
    hook_head_index: None = None


def _flattened(raw: dict[str, Any]) -> dict[str, Any]:
    """One level and one spelling, without the keys that are switched off."""
    top = dict(raw)
    flat = (top.pop("metadata", None) or {}) | (top.pop("activation_fn_kwargs", None) or {}) | top
    # Of TransformerLens's ways to load a model, this one alone changes the residual stream.
    if (flat.pop("model_from_pretrained_kwargs", None) or {}).get("center_writing_weights"):
        flat["model_from_pretrained_kwargs.center_writing_weights"] = True
    flat["normalize_activations"] = flat.get("normalize_activations") or "none"
    flat = {key: value for key, value in flat.items() if value is not None}
    return {new: flat.pop(old) for old, new in _RENAMED.items() if old in flat} | flat


def read(path: Path) -> SAE:
    config_path = path.with_name("cfg.json")
    config = settings(_Config, _flattened(read_json(config_path)), _HARMLESS.split(), config_path)
    is_topk = "topk" in (config.architecture, config.activation_fn_str)
    is_batch = config.architecture.endswith("batchtopk")
    if is_topk and (config.k is None or config.k % 1):
        raise LoadError(f"{config_path}: k is missing, or is not a whole number.")

    tensors = read_tensors(path)[0]
    for name in ("scaling_factor", "finetuning_scaling_factor"):
        if name in tensors and (tensors[name] == 1).all():
            del tensors[name]
    if "log_threshold" in tensors:
        tensors["threshold"] = tensors.pop("log_threshold").float().exp()
    names = ["W_enc", "b_enc", "W_dec", "b_dec"]
    names += ["threshold"] * (config.architecture == "jumprelu") + ["topk_threshold"] * is_batch
    columns, b_enc, w_dec, b_dec, *threshold = exactly(tensors, names, path)
    check_agree(path, d_in=(config.d_in, len(b_dec)), d_sae=(config.d_sae, len(b_enc)))
    if is_batch:
        threshold = [batch_threshold(threshold[0], b_enc, path)]
    w_enc = columns.T.contiguous()
    if config.apply_b_dec_to_input:
        b_enc = b_enc - w_enc @ b_dec
    if (is_topk or is_batch) and config.rescale_acts_by_decoder_norm:
        lengths = w_dec.norm(dim=1, keepdim=True)
        w_enc, b_enc, w_dec = w_enc * lengths, b_enc * lengths[:, 0], w_dec / lengths
    hook = config.hook_name or config.hf_hook_name
    return SAE(
        w_enc,
        b_enc,
        w_dec,
        b_dec,
        layer=layer_of(hook, path) if hook else None,
        k=int(config.k) if is_topk and config.k else None,
        threshold=threshold[0] if threshold else None,
        normalization=config.normalize_activations,
    )
